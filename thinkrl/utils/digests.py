"""Hashes of files and values, to tell whether an input has changed."""

import hashlib
import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

READ_BUDGET = 2**28
"""The most bytes that are read of one input. Of a larger one, evenly spread windows are hashed."""

_WINDOW_BYTES = 2**14
_LONGEST_PATH = 1024
# These decide where and how fast a command's rows are made, so a second try may change them.
_FREE_KEYS = frozenset(
    {
        "api_key_env",
        "cache",
        "router_replay",
        "device",
        "device_map",
        "max_cache_gb",
        "max_concurrent",
        "max_tokens_per_microbatch",
        "retries",
        "template_date",
    }
)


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


def digest_of_job(settings: Mapping[str, Any], rows: Iterable[object]) -> str:
    """Hash a command's settings, the code and weights that they name, and its rows."""
    return digest_of([_described(settings), *map(digest_of, rows)])


def _described(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [[k, _described(value[k])] for k in sorted(value.keys() - _FREE_KEYS, key=str)]
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if isinstance(value, str | Path):
        return [str(value), _state_of(str(value))]
    if isinstance(value, int | float | None):
        return value
    # An object's `repr` may hold its address, which the next process does not share.
    code = getattr(value, "func", value)
    code = code if inspect.isroutine(code) or inspect.isclass(code) else type(code)
    with suppress(OSError, TypeError):
        return inspect.getsource(code)
    return code.__qualname__


def _state_of(name: str) -> list[object]:
    """Return what shows a change in the Python file or the saved model that a setting may name."""
    with suppress(OSError, ValueError, RuntimeError):
        if (file := name.rpartition(":")[0]).endswith(".py"):
            return [digest_of_file(Path(file).expanduser())]
        if 0 < len(name) < _LONGEST_PATH:
            weights = sorted(Path(name).expanduser().glob("*.safetensors"))
            return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in weights]
    return []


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
