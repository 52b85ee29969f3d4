"""`thinkrl plan`."""

from typing import Annotated

import typer

import thinkrl
from thinkrl.scripts.shared import ConfigFile, overrides_like, show


def command(
    config: ConfigFile,
    overrides: Annotated[list[str] | None, overrides_like("peft.method=lora")] = None,
    gpus: Annotated[int, typer.Option(help="The number of cards; 0 for this machine's CPU.")] = 1,
    gpu_memory: Annotated[
        float | None, typer.Option(metavar="GB", help="Each card's GiB, as nvidia-smi has it.")
    ] = None,
    prompt_length: Annotated[
        int | None, typer.Option(help="The tokens of the longest prompt. By default 256.")
    ] = None,
) -> None:
    """Simulate a run's memory, with no weights and no GPU. The exit status is 2 unless it fits."""
    plan = thinkrl.plan(
        config, overrides or (), gpus=gpus, gpu_memory=gpu_memory, prompt_length=prompt_length
    )
    show(str(plan))
    raise typer.Exit(0 if plan.fits else 2)
