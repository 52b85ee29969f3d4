"""Opening text as people save it: gzipped, with a byte-order mark, in UTF-16 or a code page."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TextIO, cast

from thinkrl.utils import limits
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.logging import WarnOnce

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

_GZIP_MAGIC = b"\x1f\x8b"
_SAMPLE_SIZE = limits.MIB
_SAMPLE_LINES = 200
_WESTERN = "cp1252"
_CODE_PAGES = [*(f"cp{number}" for number in range(1250, 1258)), "cp874"]
_CODE_PAGES += ["cp932", "gb18030", "cp949", "cp950"]

warn_once = WarnOnce()
"""A streamed file is opened again in each epoch, and one warning about it is enough."""


@contextmanager
def open_text(path: Path, encoding: str | None = None, setting: str = "") -> Iterator[TextIO]:
    """Open a text file, in which every kind of line end reads as a newline.

    Args:
        path: The file. If it is gzipped, it is unpacked.
        encoding: By default, the Unicode encoding that the file's first bytes show.
        setting: The key with which the user can name the encoding, for messages.

    Raises:
        InputError: The file cannot be read, or its encoding is in doubt. Also within the block.
    """
    try:
        encoding = encoding or _find_encoding(path, setting)
        with _open_bytes(path) as data, io.TextIOWrapper(data, encoding) as text:
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text
    except UnicodeError as error:
        raise _undecodable(path, encoding or "utf-8", setting) from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"Could not read {path}: {first_line(error).rstrip('.')}. "
            "Check that the file is whole, and that you may read it."
        ) from error


class _BoundedGzip(gzip.GzipFile):
    """Refuses to unpack to many times the size of what it has read."""

    def __init__(self, packed: BinaryIO, path: Path) -> None:
        super().__init__(fileobj=packed, mode="rb")
        self._packed, self._path = packed, path
        # Unpacking is much faster than parsing, so trying the start makes the refusal quick.
        while packed.tell() < _SAMPLE_SIZE and self.read1(_SAMPLE_SIZE):
            pass
        self.seek(0)

    def read1(self, size: int = -1) -> bytes:
        data = super().read1(size)
        if self.tell() > max(limits.FREE_GZIP_SIZE, limits.MAX_GZIP_RATIO * self._packed.tell()):
            raise InputError(
                f"{self._path} unpacks to more than {limits.MAX_GZIP_RATIO} times its size, which "
                "is the limit. If that is right, unpack it with gunzip first."
            )
        return data


@contextmanager
def _open_bytes(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        if file.peek(2).startswith(_GZIP_MAGIC):
            with _BoundedGzip(file, path) as unpacked:
                yield cast(BinaryIO, unpacked)
        else:
            yield file


def _find_encoding(path: Path, setting: str) -> str:
    with _open_bytes(path) as data:
        start = data.read(_SAMPLE_SIZE)
    if (encoding := json.detect_encoding(start)) != "utf-8":
        return encoding
    if len(start) == _SAMPLE_SIZE:
        # The sample may end inside a character.
        start = start[:-3] + re.sub(rb"[\xc2-\xf4][\x80-\xbf]*\Z", b"", start[-3:])
    lines = {n: line for n, line in enumerate(start.splitlines(), start=1) if not line.isascii()}
    # With any line in UTF-8, the others are damage, which reading them will report.
    if not lines or any(_decoded(line, "utf-8") for line in lines.values()):
        return encoding
    if not _is_western(sample := b"\n".join(lines.values())):
        return encoding
    fix = f"set {setting}=NAME" if setting else "save it as UTF-8"
    warn_once(
        f"{path} encoding",
        f"{path} is not UTF-8, so it is read as Western Windows text ({_WESTERN}). Line "
        f"{min(lines)} then has {_excerpt(sample, _WESTERN)}. If that looks wrong, {fix}.",
    )
    return _WESTERN


def _is_western(sample: bytes) -> bool:
    """Detectors often mistake one code page for another, so only the commonest is ever taken."""
    matches = _likely_code_pages(sample)
    western = next((m for m in matches if str(m) == _decoded(sample, _WESTERN)), None)
    if western is None:
        return False
    # In English, the few signs that differ leave the detector with a tie.
    is_tied = western.chaos <= matches[0].chaos and western.coherence >= matches[0].coherence > 0
    return western is matches[0] or (is_tied and western.language == "English")


def _undecodable(path: Path, encoding: str, setting: str) -> InputError:
    number = _first_bad_line(path, encoding)
    cause = f"{path}, line {number}: this is not {encoding.upper().removesuffix('-SIG')} text."
    if not setting:
        return InputError(f"{cause} Save the file as UTF-8.")
    readings = ""
    if encoding == "utf-8":
        with _open_bytes(path) as data, io.TextIOWrapper(data, "latin-1") as text:
            lines = islice(_lines(text), number - 1, number + _SAMPLE_LINES)
            odd = [line for line in lines if not line.isascii()]
        sample = "".join(odd).encode("latin-1")[:_SAMPLE_SIZE]
        names = [_WESTERN, *(match.encoding for match in _likely_code_pages(sample)[:3])]
        # Of code pages that give the same text, the likeliest is shown.
        distinct = {sample.decode(name, "replace"): name for name in reversed(names)}.values()
        for name in sorted(distinct, key=names.index):
            rivals = names if name == _WESTERN else (_WESTERN, name)
            readings += f" In {name} it reads {_excerpt(sample, name, rivals)}."
    return InputError(f"{cause}{readings} Set {setting}=NAME, or save the file as UTF-8.")


def _first_bad_line(path: Path, encoding: str) -> int:
    """Text is decoded in blocks, so the line is found by decoding it in two lenient ways."""
    with (
        _open_bytes(path) as first,
        _open_bytes(path) as second,
        io.TextIOWrapper(first, encoding, "replace") as marked,
        io.TextIOWrapper(second, encoding, "ignore") as skipped,
    ):
        pairs = enumerate(zip_longest(_lines(marked), _lines(skipped)), start=1)
        try:
            return next((number for number, (a, b) in pairs if a != b), 1)
        except UnicodeError:  # UTF-16 without its mark.
            return 1


def _lines(text: TextIO) -> Iterator[str]:
    return iter(lambda: text.readline(limits.MAX_ROW_SIZE), "")


def _likely_code_pages(sample: bytes) -> list["CharsetMatch"]:
    from charset_normalizer import from_bytes

    return list(from_bytes(sample, cp_isolation=_CODE_PAGES, preemptive_behaviour=False))


def _decoded(data: bytes, encoding: str) -> str | None:
    try:
        return data.decode(encoding)
    except UnicodeError:
        return None


def _excerpt(data: bytes, encoding: str, rivals: Sequence[str] = ()) -> str:
    """Quote the text around the first byte that `rivals` read differently, or that is not ASCII."""
    odd = [byte for byte in range(128, 256) if byte in data]
    disputed = [byte for byte in odd if len({_decoded(bytes([byte]), r) for r in rivals}) > 1]
    first = min(map(data.index, disputed or odd), default=0)
    start = max(first - 12, data.rfind(b"\n", 0, first) + 1)
    return repr(data[start : first + 60].decode(encoding, "replace").partition("\n")[0][:24])
