"""One HTML file that holds its own data, style and script, and loads nothing."""

from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path

from thinkrl.diagnostics.report.runs import describe_runs
from thinkrl.utils.files import write_atomically
from thinkrl.utils.pages import encode_finite, fill_page

_SCRIPTS = ("text", "summary", "chart", "curves", "samples", "page")
_SIGNATURE = b'<meta name="generator" content="thinkrl report">'


def write_report(runs: Sequence[Path], out: Path) -> None:
    """Write the report of one run, or of several side by side. They need not have finished.

    Args:
        runs: Run folders. The others are compared with the first.
        out: The file, which is replaced whole or not at all.

    Raises:
        InputError: A folder holds no run.
    """
    data = {"written": datetime.now(UTC).isoformat(), "runs": describe_runs(runs)}
    assets = files("thinkrl.diagnostics.report") / "assets"
    write_atomically(out, fill_page(assets, _SCRIPTS, data=encode_finite(data)))


def is_report(path: Path) -> bool:
    """Return whether `write_report` wrote a file, so that replacing it loses nothing."""
    with path.open("rb") as file:
        return _SIGNATURE in file.read(200)
