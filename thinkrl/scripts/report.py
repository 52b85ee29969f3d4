"""`thinkrl report`."""

from pathlib import Path
from typing import Annotated

import typer

import thinkrl
from thinkrl.scripts.shared import show


def command(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN", help="Run folders. Others are compared with the first."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="By default RUN/report.html, or comparison.html for several runs."),
    ] = None,
) -> None:
    """Write one offline page that shows a run, finished or live, or several side by side."""
    show(f"The report is in {thinkrl.report(*runs, out=out)}")
