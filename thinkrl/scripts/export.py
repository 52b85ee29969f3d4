"""`thinkrl export`."""

from pathlib import Path
from typing import Annotated

import typer

import thinkrl
from thinkrl.scripts.shared import show


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, checkpoint or adapter.")],
    out: Annotated[Path, typer.Option(help="A new folder for the model.")],
    dtype: Annotated[
        str, typer.Option(help="float32, bfloat16, float16, or auto for the base model's.")
    ] = "auto",
    push: Annotated[
        str | None,
        typer.Option(metavar="USER/NAME", help="Upload it to this repository of the hub."),
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Let anyone see that repository.")
    ] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run code that comes with the model.")
    ] = False,
) -> None:
    """Write a model that is ready to serve, with any adapter merged, and check it."""
    check = thinkrl.export(
        run, out, dtype=dtype, push=push, public=public, trust_remote_code=trust_remote_code
    )
    show(f"Wrote {out}. {check.describe()}")
    if check.dtype != "float32":
        show("--dtype float32 would round nothing.")
    if check.from_base is not None:
        show(f"The merged adapter moves them by up to {check.from_base:.2g} from the base model's.")
    if check.url is not None:
        show(f"Pushed it to {check.url}")
