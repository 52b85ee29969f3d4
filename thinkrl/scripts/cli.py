"""The `thinkrl` command. Each subcommand imports what it needs, so that --help is instant."""

import inspect
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import thinkrl
from thinkrl import registry as registries
from thinkrl.api import stream_answers
from thinkrl.config.files import copy_shipped_config, read_config, shipped_configs
from thinkrl.scripts import checking, evaluating, judging, reasoning, reporting
from thinkrl.scripts.shared import ConfigFile, is_main_process, overrides_like, show
from thinkrl.scripts.summary import summarise_run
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


@app.command()
def train(
    config: ConfigFile,
    overrides: Annotated[list[str] | None, overrides_like("train.steps=5")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the newest checkpoint.")
    ] = False,
) -> None:
    """Train a model. An earlier run is never overwritten."""
    values = read_config(config, overrides or ())
    result = thinkrl.train(values, resume=resume)
    if is_main_process():
        show(summarise_run(result))


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="The model to train; under an adapter, its base.")],
    host: Annotated[str, typer.Option(help="Any but loopback needs VLLM_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    executable: Annotated[str, typer.Option(help="vLLM's command, in any environment.")] = "vllm",
    transport: Annotated[str, typer.Option(help="How weights arrive: auto, nccl, gloo.")] = "auto",
) -> None:
    """Start vLLM, set up for weight updates. Other flags, after MODEL, are passed on to it."""
    from thinkrl.integration.vllm import server

    server.serve(
        model, host=host, port=port, executable=executable, transport=transport, extra=context.args
    )


@app.command()
def generate(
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
    """Sample answers from a model. Set how with overrides, such as rollout.temperature=0."""
    prompts = prompt or ()
    answers = stream_answers(
        config, overrides or (), model, prompts, image or (), data, samples, out
    )
    for episode in answers:
        if out is None:
            if len(prompts) * samples != 1:
                show(f"\n> {episode.task.messages[-1]['content']}")
            show(episode.completion)
    if out is not None:
        show(f"Wrote the answers to {out}")


@app.command()
def export(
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
        show(registry.plural.replace("_", " ").capitalize())
        for name in registry:
            try:
                show(f"  {name:<24}{_summary(registry[name])}")
            except InputError as error:
                show(f"  {name:<24}Unavailable. {error}")
    show("Configs, for `thinkrl init`")
    for name, path in shipped_configs().items():
        title = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        show(f"  {name:<24}{title}")


def _summary(component: Any) -> str:
    return (inspect.getdoc(component) or "").partition("\n")[0]


@app.command()
def init(name: Annotated[str, typer.Argument(help="A config that `thinkrl list` shows.")]) -> None:
    """Write a shipped config into the current folder."""
    path = copy_shipped_config(name, Path())
    command = {"eval": "eval", "reasoning": "reason"}.get(name.partition("/")[0], "train")
    show(f"Wrote {path}. Run it with: thinkrl {command} --config {path}")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command. The exit status is 2 for a fault in the input, and 1 for any other."""
    try:
        app(arguments, prog_name="thinkrl")
    except ThinkRLError as error:
        console.print(printable(without_keys(f"Error: {error}")), style="red")
        sys.exit(2 if isinstance(error, InputError) else 1)
