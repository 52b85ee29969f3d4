"""The `check` command."""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from thinkrl.training.config.files import load_config
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import printable


def check(
    config: Annotated[Path, typer.Option("--config", "-c", help="A YAML config.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Changes, such as model.name=PATH."),
    ] = None,
) -> None:
    """Rehearse a run: read its data, test its model, and estimate its cost. Nothing is written."""
    settings = load_config(config, overrides or ())
    from thinkrl.training.checking.api import rehearse

    is_main, items = os.environ.get("RANK", "0") == "0", []
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    for item in rehearse(settings):
        items.append(item)
        if is_main:
            print(printable(item.format(width)), flush=True)
    if faults := [item.name for item in items if item.status == "fault"]:
        raise InputError(f"The check found faults in: {', '.join(faults)}. Their fixes are above.")
    if is_main:
        num_warnings = sum(item.status == "warning" for item in items)
        print(f"\nNo faults, and {num_warnings or 'no'} warning{'s' * (num_warnings != 1)}.")
