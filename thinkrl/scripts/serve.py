"""`thinkrl serve`."""

from pathlib import Path
from typing import Annotated

import typer

from thinkrl.config.command_inputs import read_inputs
from thinkrl.config.runs import is_run
from thinkrl.utils.errors import InputError, suggest

CONTEXT_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}
_SAMPLERS = ("auto", "vllm", "local")


def command(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(help="A model or a run. For a trainer under an adapter, its base.")
    ],
    host: Annotated[str, typer.Option(help="Any but loopback needs VLLM_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    sampler: Annotated[
        str, typer.Option(help="vllm, local, or auto: local for a run, and where vLLM is missing.")
    ] = "auto",
    executable: Annotated[str, typer.Option(help="vLLM's command, in any environment.")] = "vllm",
    transport: Annotated[str, typer.Option(help="How weights arrive: auto, nccl, gloo.")] = "auto",
) -> None:
    """Serve OpenAI's chat API: on vLLM, set up for weight updates, or on the local sampler.

    Other flags, after MODEL, are passed on to vLLM. The local sampler takes overrides, such as
    rollout.max_new_tokens=512.
    """
    from thinkrl.integration.vllm import server

    if sampler not in _SAMPLERS:
        raise InputError(f"--sampler: '{sampler}' is unknown. {suggest(sampler, _SAMPLERS)}")
    folder = Path(model).expanduser()
    run = folder if folder.is_dir() and is_run(folder) else None
    flags = [argument for argument in context.args if argument.startswith("-")]
    names_vllm = bool(flags) or (executable, transport) != ("vllm", "auto")
    if sampler == "auto" and not names_vllm and (run or not server.locate_program(executable)):
        sampler = "local"
    if sampler != "local":
        options = {"executable": executable, "transport": transport}
        server.serve(model, host=host, port=port, extra=context.args, **options)
    if names_vllm:
        raise InputError("The local sampler takes none of vLLM's flags. Remove them, or --sampler.")
    from thinkrl.rollouts.agents.serving import serve_locally

    values, _ = read_inputs(run, context.args, model=None if run else model)
    serve_locally(values, model, host, port)
