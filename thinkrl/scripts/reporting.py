"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.logging import printable

_COMPARISON = "comparison.html"


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN...", help="Run folders. Others are compared with the first."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(help=f"By default RUN/report.html, or {_COMPARISON} for several runs."),
    ] = None,
) -> None:
    """Write one offline page that shows a run, finished or live, or several side by side."""
    from thinkrl.training.report.page import is_report, write_report
    from thinkrl.training.saving.layout import REPORT

    runs = [run.expanduser() for run in runs]
    if out is None:
        out = runs[0] / REPORT if len(runs) == 1 else Path(_COMPARISON)
    elif (out := out.expanduser()).is_dir() or not out.parent.is_dir():
        raise InputError(f"--out: {out} must be a file, in a folder that exists.")
    try:
        if out.exists() and not (out.is_file() and is_report(out)):
            raise InputError(f"{out} exists and is not a report. Name another file with --out.")
        write_report(runs, out)
    except OSError as error:
        raise InputError(
            f"Cannot make {out} ({first_line(error)}). The runs must be readable, and --out "
            "must name a place that can be written."
        ) from error
    print(printable(f"The report is in {out}"))
