"""`thinkrl.report`: from run folders to a page."""

from pathlib import Path

from thinkrl.config.run_layout import REPORT
from thinkrl.config.runs import missing_files
from thinkrl.diagnostics.report.page import is_report, write_report
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.files import make_folders_above
from thinkrl.utils.logging import logger


def report(*runs: str | Path, out: str | Path | None = None) -> Path:
    """Do the work of `thinkrl.report`."""
    folders = [Path(run).expanduser() for run in runs]
    if out is None:
        page = folders[0] / REPORT if len(folders) == 1 else Path("comparison.html")
    elif (page := Path(out).expanduser()).is_dir():
        raise InputError(f"--out: {page} must be a file, and is a folder.")
    else:
        make_folders_above(page)
    try:
        if page.exists() and not (page.is_file() and is_report(page)):
            raise InputError(f"{page} exists and is not a report. Name another file with --out.")
        write_report(folders, page)
    except OSError as error:
        raise InputError(
            f"Cannot make {page} ({first_line(error)}). The runs must be readable, and --out "
            "must name a place that can be written."
        ) from error
    for folder in folders:
        if missing := missing_files(folder):
            logger.warning(f"{folder} lacks {', '.join(missing)}. The report shows what is left.")
    return page
