"""Hashes of files and values, to tell whether an input has changed."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

READ_BUDGET = 2**28
"""The most bytes that are read of one input. Of a larger one, evenly spread windows are hashed."""

_WINDOW_BYTES = 2**14


def digest_of(value: Any) -> str:
    """Hash nested JSON values, which may also hold bytes, sets, arrays and pictures."""
    text = json.dumps(value, default=_as_json, skipkeys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def digest_of_file(path: Path, budget: int = READ_BUDGET) -> str:
    """Hash a file's size and content, reading about `budget` bytes at most."""
    with path.open("rb") as file:
        return digest_of_span(file, 0, path.stat().st_size, budget)


def digest_of_span(file: IO[bytes], start: int, size: int, budget: int) -> str:
    """Hash `size` bytes of a file from `start`, reading about `budget` bytes at most."""
    digest = hashlib.sha256(str(size).encode())
    for offset in _windows(size, budget):
        file.seek(start + offset)
        digest.update(file.read(min(_WINDOW_BYTES, size - offset)))
    return digest.hexdigest()[:32]


def _windows(size: int, budget: int) -> Iterator[int]:
    count = max(budget // _WINDOW_BYTES, 2)
    if size <= max(budget, count * _WINDOW_BYTES):
        return iter(range(0, size, _WINDOW_BYTES))
    return ((size - _WINDOW_BYTES) * index // (count - 1) for index in range(count))


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(map(digest_of, value))
    if hasattr(value, "tobytes"):
        value = value.tobytes()
    if isinstance(value, bytes | bytearray):
        return hashlib.sha256(value).hexdigest()
    # An address differs in every process.
    return type(value).__qualname__ if " at 0x" in (text := repr(value)) else text
