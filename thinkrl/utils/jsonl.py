"""The JSON Lines that ThinkRL itself writes. Users' files are read by `thinkrl.data.readers`."""

import json
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

Line = dict[str, Any]


def read_jsonl(path: Path) -> Iterator[Line | None]:
    """Yield each line of a file, or None for one that is damaged."""
    with path.open("rb") as lines:
        yield from map(parse_line, lines)


def whole_lines(path: Path, span: range) -> Iterator[bytes]:
    """Yield the lines that start in a span of bytes, but not one that is only half written."""
    if not span:
        return
    with path.open("rb") as file:
        if span.start:
            file.seek(span.start - 1)
            file.readline()
        offset = file.tell()
        for line in file:
            if offset >= span.stop or not line.endswith(b"\n"):
                return
            offset += len(line)
            yield line


def parse_line(line: str | bytes, loads: Callable[[Any], Line] = json.loads) -> Line | None:
    """Return what a line holds, or None if it is damaged."""
    try:
        return loads(line)
    except (ValueError, RecursionError):
        return None


def encode_line(row: Mapping[str, Any], *, ensure_ascii: bool = True) -> bytes:
    """Return a row's line. A value that JSON lacks becomes text."""
    text = json.dumps(row, ensure_ascii=ensure_ascii, default=str)
    return f"{text}\n".encode(errors="backslashreplace")


def append_jsonl(
    path: Path, rows: Iterable[Mapping[str, Any]], *, ensure_ascii: bool = True
) -> None:
    """Append all of the rows, or none."""
    content = b"".join(encode_line(row, ensure_ascii=ensure_ascii) for row in rows)
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError:
        # A full disk takes as much as fits, which would leave half a line.
        with suppress(OSError):
            os.truncate(path, size)
        raise


def truncate_jsonl(path: Path, limit: int) -> None:
    """Keep only the whole lines among a file's first `limit` bytes."""
    size = 0
    if limit and path.stat().st_size:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
            size = view.rfind(b"\n", 0, limit) + 1
    os.truncate(path, size)
