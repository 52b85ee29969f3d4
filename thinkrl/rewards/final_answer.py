"""Finding the final answer in a completion. Every function here takes linear time."""

import re
from collections.abc import Callable
from typing import NamedTuple

_BRACES = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]")
_ANSWER_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL)
_HASH_LINE = re.compile(r"####++\s*+([^\n]*+)")
_WORD = re.compile(r"(?<![\\{a-z])[a-z]{2}", re.IGNORECASE)
# As in "I will put it in \boxed{your answer}".
_PLACEHOLDER = re.compile(
    r"(?:\\text\{)?[<\[]?(?:(?:(?:your|my|the|final)[ _]){0,2}answer(?: here)?"
    r"|\.{3}|\\[lc]?dots|\?)[>\]]?\}?",
    re.IGNORECASE,
)
CORRECTION = re.compile(
    r"\bno[,:.!]|\b(?:wait|actually|mistake|wrong|incorrect|correction|sorry|oops|final answer)\b",
    re.IGNORECASE,
)


class Mention(NamedTuple):
    """A candidate for the final answer, and where it stands in the text."""

    text: str
    start: int
    end: int


def last_run(mentions: list[Mention], text: str, breaks: Callable[[str], object]) -> list[Mention]:
    """Return the last mention, and those before it up to a gap in `text` that `breaks` the run."""
    first = len(mentions) - 1
    while first > 0 and not breaks(text[mentions[first - 1].end : mentions[first].start]):
        first -= 1
    return mentions[first:]


def standing(mentions: list[Mention], text: str) -> list[str]:
    """Return the distinct candidates after the last correction that stands between two of them."""
    return list(dict.fromkeys(m.text for m in last_run(mentions, text, CORRECTION.search)))


def boxes(text: str) -> list[Mention]:
    r"""Return each closed `\boxed{...}` that holds no other box, and no mere placeholder."""
    found: list[Mention] = []
    opened: list[re.Match[str]] = []
    last_box = -1
    for token in _BRACES.finditer(text):
        if token[0] == "}" and opened:
            opening = opened.pop()
            if opening[0] != "{" and last_box < opening.start():
                last_box = opening.start()
                content = text[opening.end() : token.start()].strip()
                found.append(Mention(content, opening.start(), token.end()))
        elif token[0].endswith("{") and token[0] != "\\{":
            opened.append(token)
    return [box for box in found if box.text and not _PLACEHOLDER.fullmatch(box.text)]


def answer_tags(text: str) -> list[Mention]:
    """Return each `<answer>...</answer>` that is not blank."""
    return matches(_ANSWER_TAG, text)


def hash_lines(text: str, *, with_words: bool = False) -> list[Mention]:
    """Return the line after each `####`. One that holds a word is likelier a Markdown heading."""
    return [line for line in matches(_HASH_LINE, text) if with_words or not _WORD.search(line.text)]


def matches(pattern: re.Pattern[str], text: str) -> list[Mention]:
    """Return the first group of each match, unless it is blank."""
    found = (Mention((match[1] or "").strip(), *match.span()) for match in pattern.finditer(text))
    return [mention for mention in found if mention.text]
