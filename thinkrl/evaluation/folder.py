"""The folder that an evaluation writes, and reading it back as a baseline."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from thinkrl.data.records import Task
from thinkrl.evaluation.figures import Figures
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.files import write_atomically
from thinkrl.utils.logging import logger

ROWS, SUMMARY = "rows.jsonl", "summary.json"


class EvalFolder:
    """Claims a new or empty folder. If it is closed without a row, it leaves nothing behind.

    Args:
        path: The folder.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._made = [folder for folder in (path, *path.parents) if not folder.exists()]
        try:
            path.mkdir(parents=True, exist_ok=True)
            if any(path.iterdir()):
                raise InputError(f"--out: {path} is not empty. Name a new folder.")
            self._rows = (path / ROWS).open("x", encoding="utf-8")
        except OSError as error:
            raise InputError(f"--out: cannot write to {path} ({first_line(error)}).") from error

    def add_row(self, row: Mapping[str, Any]) -> None:
        """Append one problem's line."""
        print(json.dumps(row, default=str), file=self._rows, flush=True)

    def finish(self, summary: Mapping[str, Any]) -> None:
        """Write the summary, which marks the evaluation as complete."""
        write_atomically(self._path / SUMMARY, json.dumps(summary, indent=2) + "\n")

    def close(self) -> None:
        """Close the file of rows."""
        is_empty = self._rows.tell() == 0
        self._rows.close()
        if is_empty:
            (self._path / ROWS).unlink()
            for folder in self._made:
                if not any(folder.iterdir()):
                    folder.rmdir()


def row_id(task: Task) -> str:
    """Return a hash of a task's prompt and other columns, by which two evaluations are paired."""
    text = json.dumps(task.row.columns, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def read_baseline(path: Path, tasks: Sequence[Task], settings: Mapping[str, Any]) -> list[Figures]:
    """Return an earlier evaluation's figures for each task, and warn if its settings differ.

    Raises:
        InputError: It is unfinished or damaged, or its rows are others.
    """
    try:
        earlier = dict(json.loads((path / SUMMARY).read_bytes())["settings"])
        with (path / ROWS).open("rb") as lines:
            rows = [(row["id"], dict(row["figures"])) for row in map(json.loads, lines)]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"--baseline: {path} is not a finished evaluation ({first_line(error)}). "
            "Run thinkrl eval on the other model first, and name its --out folder."
        ) from error
    fix = "A paired comparison needs the same data, prompt template and limit."
    if len(rows) != len(tasks):
        raise InputError(f"--baseline: {path} has {len(rows)} rows, not {len(tasks)}. {fix}")
    for task, (earlier_id, _) in zip(tasks, rows, strict=True):
        if earlier_id != row_id(task):
            raise InputError(f"--baseline: {path} has another row for {task.row.place}. {fix}")
    if changed := [key for key in ("rewards", "rollout") if earlier.get(key) != settings[key]]:
        logger.warning(f"The baseline differs in {' and '.join(changed)}, not only in its model.")
    return [figures for _, figures in rows]
