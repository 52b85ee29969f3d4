"""What several commands take, and how they print."""

import os
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from thinkrl.utils.errors import InputError, nearest
from thinkrl.utils.logging import printable

ConfigFile = Annotated[Path, typer.Option("--config", "-c", help="A YAML config.")]
ConfigOrRun = Annotated[Path, typer.Option("--config", "-c", help="A YAML config or a run folder.")]
NewRows = Annotated[Path, typer.Option(help="A new .jsonl, .json, .csv, .tsv or .parquet file.")]


def overrides_like(example: str, what: str = "Changes") -> Any:
    """Return the argument `overrides`, which takes changes to the config.

    It also gets the command's unknown flags, as other trainers take their settings as flags.
    """

    def refuse_flags(context: typer.Context, words: list[str] | None) -> list[str] | None:
        for flag in (word.partition("=")[0] for word in words or () if word.startswith("-")):
            params = context.command.get_params(context)
            match = nearest(flag, (o for p in params for o in p.opts if o.startswith("--")))
            hint = f"Did you mean {match}? " if match else ""
            raise InputError(
                f"{context.command_path} has no flag {flag}. {hint}"
                f"A setting is given as KEY=VALUE, without dashes, such as {example}."
            )
        return words

    return typer.Argument(
        metavar="KEY=VALUE", help=f"{what}, such as {example}.", callback=refuse_flags
    )


def folder_or_dated(out: Path | None, command: str) -> Path:
    """Return `--out`, or else a new folder under `runs/`."""
    return (out or Path("runs", time.strftime(f"{command}-%Y%m%d-%H%M%S"))).expanduser()


def show(text: str) -> None:
    """Print text, with any control characters spelt out."""
    print(printable(text), flush=True)


def is_main_process() -> bool:
    """Return whether this is the only process, or the first of a launcher's."""
    return os.environ.get("RANK", "0") == "0"
