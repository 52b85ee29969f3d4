"""What several commands take, and how they print."""

import os
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from thinkrl.utils.logging import printable

ConfigFile = Annotated[Path, typer.Option("--config", "-c", help="A YAML config.")]
ConfigOrRun = Annotated[Path, typer.Option("--config", "-c", help="A YAML config or a run folder.")]
NewRows = Annotated[Path, typer.Option(help="A new .jsonl, .json, .csv, .tsv or .parquet file.")]


def overrides_like(example: str) -> Any:
    """Return the argument that takes changes to the config."""
    return typer.Argument(metavar="[KEY=VALUE]...", help=f"Changes, such as {example}.")


def folder_or_dated(out: Path | None, command: str) -> Path:
    """Return `--out`, or else a new folder under `runs/`."""
    return (out or Path("runs", time.strftime(f"{command}-%Y%m%d-%H%M%S"))).expanduser()


def show(text: str) -> None:
    """Print text, with any control characters spelt out."""
    print(printable(text), flush=True)


def is_main_process() -> bool:
    """Return whether this is the only process, or the first of a launcher's."""
    return os.environ.get("RANK", "0") == "0"
