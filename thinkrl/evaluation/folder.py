"""The folder that an evaluation writes, and reading it back as a baseline."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from thinkrl.data.records import Row, row_id
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.files import explaining_writes, write_atomically
from thinkrl.utils.output import PartialRows, writing_rows

ROWS, SUMMARY, PAGE = "rows.jsonl", "summary.json", "tree.html"


class EvalFolder:
    """The files of one evaluation. `claim` is the way to get one.

    Attributes:
        rows: The rows that are finished so far.
    """

    def __init__(self, path: Path, rows: PartialRows) -> None:
        self._path = path
        self.rows = rows

    @classmethod
    @contextmanager
    def claim(cls, path: Path) -> Iterator["EvalFolder"]:
        """Take a new or empty folder for the block, or that of an unfinished evaluation."""
        rows = PartialRows(path / ROWS)
        own = [f".{ROWS}.lock", f".{rows.progress.name}.partial", rows.path.name]
        if rows.progress.exists():
            # It may have been stopped while it wrote its last files.
            own += [rows.progress.name, SUMMARY, PAGE, ".*.partial"]
        with making_folder(path, own), PartialRows.claim(path / ROWS, path) as rows:
            yield cls(path, rows)

    def write(self, name: str, text: str) -> None:
        """Write a file whole, or not at all."""
        with explaining_writes(self._path / name):
            write_atomically(self._path / name, text)

    def finish(
        self, summary: Mapping[str, Any], rows: Iterable[Mapping[str, Any]] | None = None
    ) -> None:
        """Write the summary, and then the rows: these, or else those that were added."""
        self.write(SUMMARY, json.dumps(summary, indent=2) + "\n")
        if rows is None:
            self.rows.finish()
            return
        with writing_rows(self._path / ROWS) as write:
            for row in rows:
                write(row)
        self.rows.discard()


@contextmanager
def making_folder(path: Path, allowed: Sequence[str]) -> Iterator[None]:
    """Make an output folder, and remove it again if the block leaves it empty.

    Args:
        path: The folder.
        allowed: Patterns of the names that it may hold already.
    """
    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(not any(map(entry.match, allowed)) for entry in path.iterdir()):
            raise InputError(f"--out: {path} is not empty. Name a new folder.")
    except OSError as error:
        raise InputError(f"--out: cannot write to {path} ({first_line(error)}).") from error
    try:
        yield
    finally:
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


def about(row: Row) -> dict[str, Any]:
    """Return the start of a row's line."""
    return {"row": row.place, "id": row_id(row), "columns": row.columns}


class Baseline(NamedTuple):
    """An earlier evaluation: its folder, its summary, and the line of each row."""

    path: Path
    summary: dict[str, Any]
    rows: list[dict[str, Any]]


def read_baseline(path: Path, rows: Sequence[Row], algorithm: str | None = None) -> Baseline:
    """Return an earlier evaluation of the same rows.

    Args:
        path: Its folder.
        rows: The rendered rows.
        algorithm: The offline algorithm whose loss is measured, if no answers are sampled.

    Raises:
        InputError: It is unfinished or damaged, or its rows or its kind are others.
    """
    try:
        summary = json.loads((path / SUMMARY).read_bytes())
        measured = dict(summary["settings"]).get("algorithm", {}).get("name")
        with (path / ROWS).open("rb") as lines:
            earlier = [
                {
                    "id": row["id"],
                    "figures": dict(row["figures"]),
                    "rewards": row.get("rewards", {}),
                }
                for row in map(json.loads, lines)
            ]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"--baseline: {path} is not a finished evaluation ({first_line(error)}). "
            "Run thinkrl eval on the other model first, and name its --out folder."
        ) from error
    if measured != algorithm:
        theirs, ours = (
            f"the loss of {x}" if x else "sampled answers" for x in (measured, algorithm)
        )
        raise InputError(
            f"--baseline: {path} measures {theirs}, and this evaluation {ours}. "
            "Evaluate both models with one config."
        )
    fix = "A paired comparison needs the same data, prompt template and limit."
    if len(earlier) != len(rows):
        raise InputError(f"--baseline: {path} has {len(earlier)} rows, not {len(rows)}. {fix}")
    for row, line in zip(rows, earlier, strict=True):
        if line["id"] != row_id(row):
            raise InputError(f"--baseline: {path} has another row for {row.place}. {fix}")
    return Baseline(path, summary, earlier)
