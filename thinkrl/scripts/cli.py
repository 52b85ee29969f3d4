"""The `thinkrl` command. Each subcommand imports what it needs, so that --help is instant."""

import inspect
import itertools
import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from thinkrl import __version__
from thinkrl import registry as registries
from thinkrl.scripts import checking, evaluating, judging, reasoning, reporting
from thinkrl.scripts.summary import summarise_run
from thinkrl.training.config.files import copy_shipped_config, read_config, shipped_configs
from thinkrl.utils.errors import InputError, ThinkRLError
from thinkrl.utils.logging import console, log_to_console, printable

app = typer.Typer(
    help="RLHF and reasoning RL for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the config, such as train.steps=5."),
]


def _show(text: str) -> None:
    print(printable(text), flush=True)


def _show_version(wanted: bool) -> None:
    if wanted:
        _show(f"thinkrl {__version__}")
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
    # Loading and saving weights would each draw a bar of their own through ours.
    if not console.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@app.command()
def train(
    config: Annotated[Path, typer.Option("--config", "-c", help="A YAML config.")],
    overrides: Overrides = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the newest checkpoint.")
    ] = False,
) -> None:
    """Train a model. An earlier run is never overwritten."""
    values = read_config(config, overrides or ())
    from thinkrl.training import api

    result = api.train(values, resume=resume)
    if os.environ.get("RANK", "0") == "0":
        _show(summarise_run(result))


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="The model to train; under an adapter, its base.")],
    host: Annotated[str, typer.Option(help="Any but loopback needs VLLM_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    executable: Annotated[str, typer.Option(help="vLLM's command, in any environment.")] = "vllm",
    transport: Annotated[str, typer.Option(help="How weights arrive: auto, nccl, gloo.")] = "auto",
) -> None:
    """Start vLLM, set up for weight updates. Other flags, after MODEL, are passed on to it."""
    from thinkrl.integration import vllm_server

    vllm_server.serve(
        model, host=host, port=port, executable=executable, transport=transport, extra=context.args
    )


@app.command()
def generate(
    overrides: Overrides = None,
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
    """Sample answers from a model. Set how with overrides, such as rollout.temperature=0."""
    values = evaluating.read_config_or_run(config, model, data, overrides or ())
    if "model" not in values:
        raise InputError("Name a model with --model, or a config with --config.")
    if bool(prompt) == bool(data):
        raise InputError("Give either prompts with --prompt, or a data set with --data.")
    if out is not None and (out.exists() or not out.parent.is_dir()):
        raise InputError(f"--out: {out} must be a new file, in a folder that exists.")
    from thinkrl.data.reading.layouts import without_aliases
    from thinkrl.training.commands import generate as generation

    episodes = generation.generate(values, prompt or (), samples, image or ())
    if out is None:
        for episode in episodes:
            if len(prompt or ()) * samples != 1:
                _show(f"\n> {episode.task.messages[-1]['content']}")
            _show(episode.completion)
        return
    # The first answer comes before the file, so that a fault in the input leaves none behind.
    episodes = itertools.chain([next(episodes)], episodes)
    with out.open("x", encoding="utf-8") as file:
        for e in episodes:
            # With several turns, the completion is their messages, as for TRL.
            answer: dict[str, Any] = {"completion": e.turns if len(e.turns) > 1 else e.completion}
            answer |= {"completion_ids": e.completion_ids, "status": e.status}
            line = without_aliases(e.task.row.columns) | answer
            print(json.dumps(line, default=str), file=file, flush=True)
    _show(f"Wrote the answers to {out}")


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, checkpoint or adapter.")],
    out: Annotated[Path, typer.Option(help="A new folder for the model.")],
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run code that comes with the model.")
    ] = False,
) -> None:
    """Write a model that plain transformers loads, with any adapter merged, and check it."""
    from thinkrl.training.commands.export import export_run

    check = export_run(run, out, trust_remote_code=trust_remote_code)
    _show(f"Wrote {out}. Its outputs are within {check.from_trained:.1e} of the trained model's.")
    if check.from_base is not None:
        _show(
            f"The merged adapter moves them by up to {check.from_base:.2g} from the base model's."
        )


app.command()(checking.check)
app.command()(reporting.report)
app.command("eval")(evaluating.evaluate)
app.command()(evaluating.score)
app.command()(reasoning.reason)
app.command("label-steps")(reasoning.label_steps)
app.command()(judging.rubrics)
app.command()(judging.pairs)


@app.command("list")
def list_components() -> None:
    """Show all that a config can name, and the shipped configs."""
    for registry in (getattr(registries, name) for name in registries.__all__ if name.isupper()):
        _show(registry.plural.replace("_", " ").capitalize())
        for name in registry:
            try:
                _show(f"  {name:<24}{_summary(registry[name])}")
            except InputError as error:
                _show(f"  {name:<24}Unavailable. {error}")
    _show("Configs, for `thinkrl init`")
    for name, path in shipped_configs().items():
        title = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        _show(f"  {name:<24}{title}")


def _summary(component: Any) -> str:
    return (inspect.getdoc(component) or "").partition("\n")[0]


@app.command()
def init(name: Annotated[str, typer.Argument(help="A config that `thinkrl list` shows.")]) -> None:
    """Write a shipped config into the current folder."""
    path = copy_shipped_config(name, Path())
    command = {"eval": "eval", "reasoning": "reason"}.get(name.partition("/")[0], "train")
    _show(f"Wrote {path}. Run it with: thinkrl {command} --config {path}")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command. The exit status is 2 for a fault in the input, and 1 for any other."""
    try:
        app(arguments, prog_name="thinkrl")
    except ThinkRLError as error:
        console.print(printable(f"Error: {error}"), style="red")
        sys.exit(2 if isinstance(error, InputError) else 1)
