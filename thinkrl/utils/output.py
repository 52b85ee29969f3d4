"""Claiming a command's output, and resuming one that an earlier call left unfinished."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.files import atomic_file, explaining_writes, flush_to_disk, write_output
from thinkrl.utils.jsonl import (
    Line,
    append_jsonl,
    encode_line,
    parse_line,
    read_jsonl,
    truncate_jsonl,
    whole_lines,
)
from thinkrl.utils.logging import logger
from thinkrl.utils.row_files import encode_rows, is_json_lines

FORMAT_VERSION = 1
LOCK = ".lock"


@contextmanager
def claim_output(out: Path, may_hold: Sequence[str] = (), key: str = "--out") -> Iterator[None]:
    """Lock an output for the block. Missing folders are made, and removed again if left empty.

    Args:
        out: A file, or with `may_hold` a folder.
        may_hold: Patterns of the names that may be in the folder already.
        key: The flag or the setting that names it.
    """
    lock = out / LOCK if may_hold else out.with_name(f".{out.name}{LOCK}")
    made = [folder for folder in lock.parents if not folder.exists()]
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        if may_hold and not all(any(map(e.match, (LOCK, *may_hold))) for e in out.iterdir()):
            raise InputError(f"{key}: {out} is not empty. Name a new folder.")
        held = FileLock(lock).acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is writing {out}. Wait, or change {key}.") from None
    except OSError as error:
        raise InputError(f"{key}: cannot write to {lock.parent} ({first_line(error)}).") from error
    try:
        yield
    finally:
        with suppress(OSError):
            # Deleted while it is held, or it might be the next process's lock that goes.
            with held:
                lock.unlink(missing_ok=True)
            for folder in made:
                folder.rmdir()


class PartialRows:
    """The finished rows of an output, in `OUT.partial`. `OUT.progress` says what they are of.

    Args:
        out: The name that the file gets once it is whole.

    Attributes:
        count: The number of rows so far.
        totals: The sums of what `add` was told to count, over all calls of the command.
    """

    def __init__(self, out: Path) -> None:
        self._out = out
        self.path = out.with_name(f"{out.name}.partial")
        self.progress = out.with_name(f"{out.name}.progress")
        self._fingerprint: str | int = ""
        self.count = 0
        self.totals: dict[str, int] = {}

    @contextmanager
    def claim(self, may_hold: Sequence[str] = ()) -> Iterator["PartialRows"]:
        """Lock the output for the block, and say how to resume if the block fails.

        Args:
            may_hold: If the output is the file's whole folder, as for `claim_output`.
        """
        out = self._out.parent if may_hold else self._out
        with claim_output(out, may_hold):
            try:
                yield self
            finally:
                if self.count and self.path.exists():
                    logger.warning(
                        f"{self.count} finished rows are kept in {self.path}. To resume, run the "
                        f"same command with --out {out}"
                    )

    def resume(self, fingerprint: str | int, totals: Sequence[str] = ()) -> list[Line]:
        """Return the rows that an earlier call has finished. It comes before any `add`.

        Args:
            fingerprint: Stands for all that decides the rows.
            totals: What to count, where the rows alone do not show how far the work has got.

        Raises:
            InputError: The earlier call had another fingerprint, or its files are damaged.
        """
        self._fingerprint, self.totals = fingerprint, dict.fromkeys(totals, 0)
        if not self.path.is_file() or not self.path.stat().st_size:
            return []
        counted_size = self._read_progress()
        # A kill or a power cut may have left half a line, or rows that the totals lack.
        rows, size = [], 0
        for line in whole_lines(self.path, range(counted_size)):
            if (row := parse_line(line)) is None:
                break
            rows.append(row)
            size += len(line)
        if totals and size != counted_size:
            raise InputError(f"{self.path} has lost some rows. Delete it to start again.")
        with explaining_writes(self.path):
            truncate_jsonl(self.path, size)
        self.count = len(rows)
        logger.info(f"Resuming after {self.count} rows.")
        return rows

    def add(self, rows: Iterable[Mapping[str, Any]], /, **counts: int) -> None:
        """Append finished rows, and add to the totals."""
        rows = list(rows)
        if not self.count:
            self._write_progress(size=0)
        with explaining_writes(self.path):
            append_jsonl(self.path, rows)
            if self.totals:
                flush_to_disk(self.path)
                self.totals = {name: total + counts[name] for name, total in self.totals.items()}
                self._write_progress(self.path.stat().st_size)
        self.count += len(rows)

    def finish(self) -> None:
        """Give the rows the output's name, and its format."""
        if not is_json_lines(self._out):
            with self.finishing() as write:
                for row in filter(None, read_jsonl(self.path)):
                    write(row)
            return
        with explaining_writes(self._out):
            flush_to_disk(self.path)
            self.path.replace(self._out)
        self.progress.unlink(missing_ok=True)

    @contextmanager
    def finishing(self) -> Iterator[Callable[[Mapping[str, Any]], object]]:
        """Yield a function that writes a row of the output, if that is not the rows as added."""
        with ExitStack() as cleanup:
            with explaining_writes(self._out):
                file = cleanup.enter_context(atomic_file(self._out))
            held: list[Mapping[str, Any]] = []
            is_streamed = is_json_lines(self._out)
            write_line = explaining_writes(self._out)(lambda row: file.write(encode_line(row)))
            yield write_line if is_streamed else held.append
            with explaining_writes(self._out):
                file.write(b"" if is_streamed else encode_rows(held, self._out))
                cleanup.close()
        self.path.unlink(missing_ok=True)
        self.progress.unlink(missing_ok=True)

    def _write_progress(self, size: int) -> None:
        state = {"format_version": FORMAT_VERSION, "fingerprint": self._fingerprint}
        write_output(self.progress, json.dumps(state | {"tally": {**self.totals, "size": size}}))

    def _read_progress(self) -> int:
        """Restore the totals, and return the number of bytes of rows that they cover."""
        fix = f"delete {self.path} to start again."
        try:
            state = json.loads(self.progress.read_bytes())
            is_newer, earlier = state["format_version"] > FORMAT_VERSION, state["fingerprint"]
            if not is_newer and earlier == self._fingerprint:
                self.totals = {name: int(state["tally"][name]) for name in self.totals}
                return int(state["tally"]["size"]) if self.totals else self.path.stat().st_size
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.progress} is missing or damaged, so {fix}") from error
        if is_newer:
            raise InputError(f"{self.progress} was written by a newer release. Upgrade ThinkRL.")
        raise InputError(
            "An unfinished call had other settings, rows, code or weights. "
            f"Run it as before, or {fix}"
        )
