"""`thinkrl init`."""

from pathlib import Path
from typing import Annotated

import typer

from thinkrl.config.files import copy_shipped_config
from thinkrl.scripts.shared import show


def command(
    name: Annotated[str, typer.Argument(help="A config that `thinkrl list` shows.")],
) -> None:
    """Write a shipped config into the current folder."""
    path = copy_shipped_config(name, Path())
    command = {"eval": "eval", "reasoning": "reason"}.get(name.partition("/")[0], "train")
    show(f"Wrote {path}. Run it with: thinkrl {command} --config {path}")
