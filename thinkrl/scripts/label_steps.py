"""`thinkrl label-steps`."""

from typing import Annotated

import typer

import thinkrl
from thinkrl.scripts.shared import ConfigOrRun, NewRows, overrides_like, show


def command(
    config: ConfigOrRun,
    out: NewRows,
    overrides: Annotated[list[str] | None, overrides_like("labelling.rollouts=16")] = None,
    data: Annotated[str | None, typer.Option(help="The problems. It sets data.train.")] = None,
) -> None:
    """Label steps by how often rollouts from them end correctly. Run it again to resume."""
    n = thinkrl.label_steps(config, overrides or (), out=out, data=data)
    show(f"Wrote {n['rows']} model-labelled solutions of {n['problems']} problems to {out}")
    if n["labels"]:
        show(
            f"{n['labels']} steps have a label, from {n['rollouts']} rollouts and {n['tokens']} "
            f"tokens: {n['rollouts'] / n['labels']:.1f} rollouts per label."
        )
    else:
        show("No step has a label: the model solved these problems always, or never.")
