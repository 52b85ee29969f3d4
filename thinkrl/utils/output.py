"""Files of rows that get their name once they are whole, and that a second call goes on with."""

import hashlib
import inspect
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from thinkrl.utils.errors import InputError
from thinkrl.utils.files import explaining_writes, flush_to_disk, write_atomically
from thinkrl.utils.logging import logger

FORMAT_VERSION = 1
# These decide where and how fast rows are made, so a second try may change them.
_FREE_KEYS = frozenset(
    {
        "api_key_env",
        "cache",
        "device",
        "device_map",
        "max_concurrent",
        "max_tokens_per_microbatch",
        "retries",
        "template_date",
    }
)
_LONGEST_PATH = 1024


class PartialRows:
    """The finished rows of an output, in `OUT.partial`. `OUT.progress` says what they are of.

    Args:
        out: The name of the whole file.
    """

    def __init__(self, out: Path) -> None:
        self._out = out
        self.path, self.progress = (
            out.with_name(f"{out.name}.{e}") for e in ("partial", "progress")
        )
        self._fingerprint = ""
        self.count = 0

    @classmethod
    @contextmanager
    def claim(cls, out: Path, named: Path | None = None) -> Iterator["PartialRows"]:
        """Lock the output for the block, and say how to go on if the block fails.

        Args:
            out: The name of the whole file.
            named: What `--out` names, if that is a folder.
        """
        with locking(out):
            rows = cls(out)
            try:
                yield rows
            finally:
                if rows.count and rows.path.exists():
                    logger.warning(
                        f"{rows.count} finished rows are kept in {rows.path}. To go on, run the "
                        f"same command with --out {named or out}"
                    )

    def resume(self, fingerprint: str) -> list[dict[str, Any]]:
        """Return the rows that an earlier call has finished. It comes before any `add`.

        Args:
            fingerprint: Stands for all that decides the rows.

        Raises:
            InputError: The earlier call had another fingerprint.
        """
        self._fingerprint = fingerprint
        if not self.path.is_file() or not self.path.stat().st_size:
            return []
        fix = f"Run it as before, or delete {self.path} to start again."
        try:
            state = json.loads(self.progress.read_bytes())
            is_newer, earlier = state["format_version"] > FORMAT_VERSION, state["fingerprint"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.progress} is missing or damaged. Delete {self.path} to start again."
            ) from error
        if is_newer:
            raise InputError(f"{self.progress} was written by a newer release. Upgrade ThinkRL.")
        if earlier != fingerprint:
            raise InputError(f"An unfinished call had other settings, rows, code or weights. {fix}")
        rows = self._read_whole_lines()
        self.count = len(rows)
        logger.info(f"Going on after {self.count} rows.")
        return rows

    def add(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Append finished rows."""
        lines = [_line(row) for row in rows]
        with explaining_writes(self.path):
            if not self.count:
                state = {"format_version": FORMAT_VERSION, "fingerprint": self._fingerprint}
                write_atomically(self.progress, json.dumps(state))
            with self.path.open("ab") as file:
                file.writelines(lines)
        self.count += len(lines)

    def finish(self) -> None:
        """Give the rows the output's name."""
        with explaining_writes(self._out):
            flush_to_disk(self.path)
            self.path.replace(self._out)
        self.discard()

    def discard(self) -> None:
        """Delete the rows, once the output has been written from them."""
        self.path.unlink(missing_ok=True)
        self.progress.unlink(missing_ok=True)

    def _read_whole_lines(self) -> list[dict[str, Any]]:
        """A kill or a full disk may have left half a line, which is cut off."""
        rows, size = [], 0
        with self.path.open("rb") as lines, suppress(ValueError):
            for line in lines:
                if line.endswith(b"\n"):
                    rows.append(json.loads(line))
                    size += len(line)
        with explaining_writes(self.path):
            os.truncate(self.path, size)
        return rows


@contextmanager
def writing_rows(out: Path) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield a function that writes a row. The file appears only if the block succeeds."""
    staging = out.with_name(f".{out.name}.partial")
    with explaining_writes(out):
        file: BinaryIO = staging.open("wb")

    def write(row: Mapping[str, Any]) -> None:
        with explaining_writes(out):
            file.write(_line(row))

    try:
        yield write
        with explaining_writes(out):
            file.close()
            flush_to_disk(staging)
            staging.replace(out)
    finally:
        with suppress(OSError):
            file.close()
        staging.unlink(missing_ok=True)


@contextmanager
def locking(out: Path) -> Iterator[None]:
    """Keep other processes from writing the same output during the block."""
    path = out.with_name(f".{out.name}.lock")
    try:
        lock = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is writing {out}. Wait for it.") from None
    except OSError as error:
        raise InputError(f"--out: cannot write to {out.parent} ({error.strerror}).") from error
    try:
        with lock:
            yield
    finally:
        path.unlink(missing_ok=True)


def fingerprint_of(settings: Mapping[str, Any], rows: Iterable[object]) -> str:
    """Return a hash of a command's settings, of the code and weights they name, and of its rows.

    Args:
        settings: The config, which may hold functions and other objects.
        rows: For each row, a value whose `repr` stands for it.
    """
    digest = hashlib.sha256(json.dumps(_described(settings), sort_keys=True).encode())
    for row in rows:
        digest.update(ascii(row).encode())
    return digest.hexdigest()


def _line(row: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(row, default=str)}\n".encode()


def _described(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(k): _described(v) for k, v in value.items() if k not in _FREE_KEYS}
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
            return [hashlib.sha256(Path(file).expanduser().read_bytes()).hexdigest()]
        if 0 < len(name) < _LONGEST_PATH:
            weights = sorted(Path(name).expanduser().glob("*.safetensors"))
            return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in weights]
    return []
