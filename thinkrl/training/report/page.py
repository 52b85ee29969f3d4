"""One HTML file that holds its own data, style and script, and loads nothing."""

import base64
import hashlib
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from string import Template

from thinkrl.training.report.encoding import encode
from thinkrl.training.report.runs import describe_runs
from thinkrl.utils.files import write_atomically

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
    # Python writes Infinity, which a browser's JSON parser refuses.
    finite = json.loads(encode(data), parse_constant=lambda _: None)
    style, script = _asset("page.css"), "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    page = Template(_asset("page.html")).substitute(
        data=encode(finite),
        style=style,
        style_hash=_digest(style),
        script=script,
        script_hash=_digest(script),
    )
    write_atomically(out, page)


def is_report(path: Path) -> bool:
    """Return whether `write_report` wrote a file, so that replacing it loses nothing."""
    with path.open("rb") as file:
        return _SIGNATURE in file.read(200)


def _asset(name: str) -> str:
    return (files("thinkrl.training.report") / "assets" / name).read_text(encoding="ascii")


def _digest(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
