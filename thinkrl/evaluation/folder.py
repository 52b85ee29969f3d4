"""The folder that an evaluation writes, and reading it back as a baseline."""

import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from thinkrl.data.records import Row, row_id
from thinkrl.evaluation.estimates import CONFIDENCE, NUM_RESAMPLES
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.files import write_output
from thinkrl.utils.jsonl import Line, read_jsonl
from thinkrl.utils.logging import logger
from thinkrl.utils.output import PartialRows
from thinkrl.utils.version import __version__

ROWS, SUMMARY, PAGE = "rows.jsonl", "summary.json", "tree.html"


def claim_folder(path: Path) -> AbstractContextManager[PartialRows]:
    """Take a new or empty folder, or that of an unfinished evaluation, and give its rows."""
    rows = PartialRows(path / ROWS)
    own = [f".{rows.progress.name}.partial", rows.path.name]
    if rows.progress.exists():
        # It may have been stopped while it wrote its last files.
        own += [rows.progress.name, SUMMARY, PAGE, ".*.partial"]
    return rows.claim(own)


def provenance(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the last keys of a summary, from which the command can be repeated."""
    libraries = {name: version(name) for name in ("torch", "transformers", "math-verify")}
    return {
        "interval": {"confidence": CONFIDENCE, "resamples": NUM_RESAMPLES},
        "settings": settings,
        "library_versions": {"thinkrl": __version__, **libraries},
    }


def write_summary(path: Path, summary: Mapping[str, Any]) -> None:
    """Write a folder's summary. Its rows come after, as they mark it as finished."""
    write_output(path / SUMMARY, json.dumps(summary, indent=2) + "\n")


def row_header(row: Row) -> dict[str, Any]:
    """Return the start of a row's line."""
    source = {"source": row.source} if row.source else {}
    return {"row": row.place, "id": row_id(row), **source, "columns": row.columns}


def rows_by_source(rows: Sequence[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Divide such lines by the name of their source, if there is a list of sources."""
    divided: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        if "source" in row:
            divided.setdefault(row["source"], []).append(row)
    return divided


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
        algorithm: The offline algorithm whose loss is measured, if no completions are sampled.

    Raises:
        InputError: It is unfinished or damaged, or its rows or its kind are others.
    """
    try:
        summary = json.loads((path / SUMMARY).read_bytes())
        measured = dict(summary["settings"]).get("algorithm", {}).get("name")
        earlier = list(map(_figures_of, read_jsonl(path / ROWS)))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"--baseline: {path} is not a finished evaluation ({first_line(error)}). "
            "Run thinkrl eval on the other model first, and name its --out folder."
        ) from error
    if measured != algorithm:
        theirs, ours = (
            f"the loss of {x}" if x else "sampled completions" for x in (measured, algorithm)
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


def warn_of_differences(changed: Sequence[str]) -> None:
    """Name the settings, if any, that keep a comparison from being one of the models alone."""
    if changed:
        logger.warning(f"The baseline differs in {' and '.join(changed)}, not only in its model.")


def _figures_of(row: Line | None) -> Line:
    if row is None:
        raise ValueError(f"a line of {ROWS} is damaged")
    return {"id": row["id"], "figures": dict(row["figures"]), "rewards": row.get("rewards", {})}
