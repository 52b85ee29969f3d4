"""Keeping API keys out of messages, logs and stored configs."""

import base64
import html
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

HIDDEN = "[hidden]"
"""What a stored config holds in place of a key."""

SHORTEST_SECRET = 12
"""Shorter keys, such as vLLM's customary "EMPTY", also occur in honest text."""

_MASK = "[key]"
_SECRET_NAME = re.compile(
    r"((api|access|secret|private|subscription)[_-]?keys?|(api|client)[_-]?secret|passw(or)?d"
    r"|authorization|(access|auth|api|hf|bearer)[_-]?token)$",
    re.IGNORECASE,
)
# These also name a column, a token of the vocabulary or a game's solution, so the value decides.
_DOUBTFUL_NAME = re.compile(r"(key|token|secret|auth|credential|cookie)s?$", re.IGNORECASE)
_RANDOM_TEXT = re.compile(r"(?=.*?(?=[^\W_]{0,9}\d)[^\W_]{10})\w[\w./+=~:-]{11,4000}")
_KEY_IN_VALUE = re.compile(
    r"^(?:Bearer +(\S{12,})|((?:sk-|hf_|gsk_|ghp_)[\w/+=-]{20,}))$"
    r"|^[\w+]+://(?:[^\s/:@]*:([^\s/@]+)@|\S*?[?&][\w-]*(?:key|token|secret)=([^\s&]+))"
)
# These hold a data set's columns and a model's tokens, under any name.
_PUBLIC_SECTIONS = ("columns", "only", "special_tokens")
# One character as JSON, a URL or HTML may write it, or else filler that a server may put between.
_SPELLING = re.compile(
    r"(?:\\+u00|\\+x|%(?:25)*)(?P<hex>[0-9a-fA-F]{2})|(?P<entity>&#?\w{1,8};)|\\+[nrt]|\\+|\s+"
)
_CHARACTER = re.compile(f"{_SPELLING.pattern}|(?P<plain>.)")

_known_keys: set[str] = set()


def find_secrets(settings: Any, path: str = "", name: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted name and the value of each setting that holds a key, or held one."""
    name = name or path.rpartition(".")[2]
    if name in _PUBLIC_SECTIONS:
        return
    if isinstance(settings, Mapping):
        for key, value in settings.items():
            yield from find_secrets(value, f"{path}.{key}".lstrip("."), str(key))
    elif isinstance(settings, list | tuple):
        for index, item in enumerate(settings):
            yield from find_secrets(item, f"{path}.{index}", name)
    elif isinstance(settings, str) and _is_secret(name, settings):
        yield path, settings


def hide_secrets(settings: Any, name: str = "") -> Any:
    """Return a copy of nested settings with `HIDDEN` in place of each key."""
    if name in _PUBLIC_SECTIONS:
        return settings
    if isinstance(settings, Mapping):
        return {key: hide_secrets(value, str(key)) for key, value in settings.items()}
    if isinstance(settings, list | tuple):
        return [hide_secrets(item, name) for item in settings]
    return HIDDEN if isinstance(settings, str) and _is_secret(name, settings) else settings


def remember_keys(*values: str) -> None:
    """Have `without_keys` mask these keys from now on, or those inside these URLs and headers."""
    for value in values:
        inner = _KEY_IN_VALUE.search(value)
        key = next(filter(None, inner.groups())) if inner else value
        if len(key) >= SHORTEST_SECRET:
            _known_keys.add(key)


def without_keys(text: str) -> str:
    """Mask every key that this process was given, in its settings or in its environment."""
    exported = (
        value
        for name, value in os.environ.items()
        if _DOUBTFUL_NAME.search(name) and _RANDOM_TEXT.fullmatch(value)
    )
    for key in {*_known_keys, *exported}:
        text = without_key(text, key)
    return text


def without_key(text: str, key: str | None) -> str:
    """Mask a key, also where it is escaped, encoded, broken across lines or cut short."""
    if not key:
        return text
    if len(key) < SHORTEST_SECRET:
        return _mask(text, [_plain(key) or key], fold_case=False)
    return _mask(text, _pieces(key), fold_case=True)


def _is_secret(name: str, text: str) -> bool:
    if text == HIDDEN or _KEY_IN_VALUE.search(text) or (text and _SECRET_NAME.search(name)):
        return True
    return bool(_DOUBTFUL_NAME.search(name) and _RANDOM_TEXT.fullmatch(text))


@lru_cache(maxsize=64)
def _pieces(key: str) -> frozenset[str]:
    """Return every stretch of a key's spellings that is too long to be there by chance."""
    raw = key.encode(errors="replace")
    # Base64 takes three bytes at a time, so what precedes the key decides how it is written.
    encoded = (base64.b64encode(raw[skip:]).decode() for skip in range(3))
    forms = [_plain(form).lower() for form in (key, *encoded)]
    return frozenset(
        form[start : start + SHORTEST_SECRET]
        for form in forms
        for start in range(max(len(form) - SHORTEST_SECRET, 0) + 1)
    )


def _mask(text: str, pieces: Iterable[str], *, fold_case: bool) -> str:
    plain = _plain(text)
    if fold_case:
        # Unlike `str.lower`, this keeps every character in its place.
        plain = plain.encode("ascii", "replace").lower().decode()
    found = [piece for piece in pieces if piece and piece in plain]
    if not found:
        return text
    spans = [match.span() for match in _CHARACTER.finditer(text) if _meaning(match)]
    hits = (hit.span() for piece in found for hit in re.finditer(re.escape(piece), plain))
    parts, end, last = [], 0, -1
    for start, stop in sorted(hits):
        if start > last:
            parts += [text[end : spans[start][0]], _MASK]
        last = max(last, stop)
        end = spans[last - 1][1]
    return "".join([*parts, text[end:]])


def _plain(text: str) -> str:
    return _SPELLING.sub(_meaning, text)


def _meaning(match: re.Match[str]) -> str:
    """Return the one character that a match stands for, or nothing for filler."""
    match match.lastgroup:
        case "hex":
            return chr(int(match["hex"], 16)).strip()
        case "entity":
            return html.unescape(match[0])[:1].strip()
        case "plain":
            return match[0]
    return ""
