"""The `thinkrl` command.

Each module in `COMMANDS` has a typer function `command`, and may have `CONTEXT_SETTINGS` for it.
All are imported at the start, so each imports its job only when it runs, and --help is instant.
"""

import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from inspect import signature
from typing import Annotated

import typer

import thinkrl
from thinkrl.registry.commands import COMMANDS
from thinkrl.scripts.shared import show
from thinkrl.utils.errors import InputError, ThinkRLError
from thinkrl.utils.logging import console, log_to_console, printable
from thinkrl.utils.secrets import without_keys

app = typer.Typer(
    help="RLHF and reasoning RL for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        show(f"thinkrl {thinkrl.__version__}")
        raise typer.Exit


def _is_not_about_the_cpu(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("Setting accelerator to CPU")


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    log_to_console()
    # Where DeepSpeed is installed, saving any model imports it, and on a CPU it warns of the CPU.
    logging.getLogger("DeepSpeed").addFilter(_is_not_about_the_cpu)
    # A download's bar would fill a log file.
    if not console.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


for name, path in COMMANDS.items():
    module = import_module(path)
    settings = {"ignore_unknown_options": "overrides" in signature(module.command).parameters}
    settings |= getattr(module, "CONTEXT_SETTINGS", {})
    app.command(name, context_settings=settings)(module.command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command. The exit status is 2 for a fault in the input, and 1 for any other."""
    try:
        app(arguments, prog_name="thinkrl")
    except ThinkRLError as error:
        console.print(printable(without_keys(f"Error: {error}")), style="red")
        sys.exit(2 if isinstance(error, InputError) else 1)
