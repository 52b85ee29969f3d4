"""`thinkrl export`."""

from pathlib import Path
from typing import Annotated

import typer

import thinkrl
from thinkrl.scripts.shared import show


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, checkpoint or adapter.")],
    out: Annotated[Path, typer.Option(help="A new folder for the model.")],
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run code that comes with the model.")
    ] = False,
) -> None:
    """Write a model that plain transformers loads, with any adapter merged, and check it."""
    check = thinkrl.export(run, out, trust_remote_code=trust_remote_code)
    show(f"Wrote {out}. Its outputs are within {check.from_trained:.1e} of the trained model's.")
    if check.from_base is not None:
        show(f"The merged adapter moves them by up to {check.from_base:.2g} from the base model's.")
