"""`thinkrl check`."""

import shutil
import sys
from typing import Annotated

import thinkrl
from thinkrl.scripts.shared import ConfigFile, is_main_process, overrides_like, show
from thinkrl.utils.errors import InputError


def command(
    config: ConfigFile,
    overrides: Annotated[list[str] | None, overrides_like("model.name=PATH")] = None,
) -> None:
    """Rehearse a run: read its data, test its model, and estimate its cost. Nothing is written."""
    settings = thinkrl.load_config(config, overrides or ())
    from thinkrl.diagnostics.checking.api import rehearse

    is_main, items = is_main_process(), []
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    for item in rehearse(settings):
        items.append(item)
        if is_main:
            show(item.format(width))
    if faults := [item.name for item in items if item.status == "fault"]:
        raise InputError(f"The check found faults in: {', '.join(faults)}. Their fixes are above.")
    if is_main:
        num_warnings = sum(item.status == "warning" for item in items)
        show(f"\nNo faults, and {num_warnings or 'no'} warning{'s' * (num_warnings != 1)}.")
