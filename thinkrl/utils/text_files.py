"""Opening text as people save it: gzipped, with a byte-order mark, in UTF-16 or a code page."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from thinkrl.utils import limits
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.logging import WarnOnce

_GZIP_MAGIC = b"\x1f\x8b"
_SAMPLE_SIZE = limits.MIB
_WESTERN, _RESEMBLING_WESTERN = "cp1252", ("cp1250", "cp1254")
# No valid text decodes to a lone surrogate.
_INVALID, _MARK_INVALID = "\ud800", "thinkrl.mark_invalid"
codecs.register_error(_MARK_INVALID, lambda error: (_INVALID, cast(UnicodeDecodeError, error).end))

warn_once = WarnOnce()
"""A streamed file is opened again in each epoch, and one warning about it is enough."""


@contextmanager
def open_text(path: Path, encoding: str | None = None, setting: str = "") -> Iterator[TextIO]:
    """Open a text file, in which every kind of line end reads as a newline.

    Args:
        path: The file. If it is gzipped, it is unpacked.
        encoding: By default, UTF-8, UTF-16, UTF-32 or cp1252, as the file's start shows.
        setting: The key with which the user can name the encoding, for messages.

    Raises:
        InputError: The file cannot be read, or is not in that encoding. Also within the block.
    """
    fix = f"Set {setting}=NAME, such as cp1252, cp1251 or gbk, or save" if setting else "Save"
    fix += " the file as UTF-8."
    try:
        encoding = encoding or _detect_encoding(path, fix)
        with _open_bytes(path) as data, io.TextIOWrapper(data, encoding) as text:
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text
    except UnicodeError as error:
        name = (encoding or "utf-8").removesuffix("-sig")
        line = _first_invalid_line(path, name)
        raise InputError(f"{path}, line {line}: this is not {name.upper()} text. {fix}") from error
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


def _detect_encoding(path: Path, fix: str) -> str:
    with _open_bytes(path) as data:
        start = data.read(_SAMPLE_SIZE)
    unicode = json.detect_encoding(start)
    # charset-normalizer is never given UTF-8: dense in symbols, it passes for UTF-16 or cp1252.
    if unicode != "utf-8" or start.isascii() or not start.decode(unicode, "ignore").isascii():
        return unicode
    from charset_normalizer import from_bytes

    matches = from_bytes(start, cp_isolation=[_WESTERN, *_RESEMBLING_WESTERN])
    likeliest = (match for match in matches if match.coherence >= matches[0].coherence)
    if not any(_WESTERN in match.could_be_from_charset for match in likeliest):
        return unicode
    text = start.decode(_WESTERN)
    first = next(index for index, character in enumerate(text) if not character.isascii())
    warn_once(
        f"{path} encoding",
        f"{path} is not UTF-8, so it is read as Western Windows text ({_WESTERN}), in which it has "
        f"{text[max(first - 12, 0) : first + 24]!r}. Is that wrong? {fix}",
    )
    return _WESTERN


def _first_invalid_line(path: Path, encoding: str) -> int:
    """Text is decoded in blocks, so the error itself does not tell the line."""
    line = 1
    # UTF-16 without its byte-order mark fails whatever the error handler.
    with suppress(UnicodeError), _open_bytes(path) as data:
        text = io.TextIOWrapper(data, encoding, _MARK_INVALID)
        while block := text.read(_SAMPLE_SIZE):
            valid, invalid, _ = block.partition(_INVALID)
            line += valid.count("\n")
            if invalid:
                break
    return line
