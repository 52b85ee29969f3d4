"""`thinkrl generate`."""

from pathlib import Path
from typing import Annotated

import typer

from thinkrl.api import stream_completions
from thinkrl.scripts.shared import overrides_like, show


def command(
    overrides: Annotated[list[str] | None, overrides_like("rollout.max_new_tokens=64")] = None,
    config: Annotated[
        Path | None, typer.Option("--config", "-c", help="A YAML config or a run folder.")
    ] = None,
    model: Annotated[str | None, typer.Option("--model", "-m", help="A hub id or folder.")] = None,
    prompt: Annotated[
        list[str] | None, typer.Option("--prompt", "-p", help="A prompt. May be repeated.")
    ] = None,
    image: Annotated[
        list[str] | None, typer.Option(help="An image file for --prompt. May be repeated.")
    ] = None,
    data: Annotated[
        str | None, typer.Option(help="A data set of prompts. It sets data.eval.")
    ] = None,
    samples: Annotated[int, typer.Option("--samples", "-n", min=1, help="Per prompt.")] = 1,
    out: Annotated[Path | None, typer.Option(help="Write JSON Lines to this new file.")] = None,
) -> None:
    """Sample completions from a model. Set how with overrides, such as rollout.temperature=0."""
    prompts = prompt or ()
    episodes = stream_completions(
        config, overrides or (), model, prompts, image or (), data, samples, out
    )
    for episode in episodes:
        if out is None:
            if len(prompts) * samples != 1:
                show(f"\n> {episode.task.messages[-1]['content']}")
            show(episode.completion)
    if out is not None:
        show(f"Wrote the completions to {out}")
