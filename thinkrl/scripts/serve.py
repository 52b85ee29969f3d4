"""`thinkrl serve`."""

from typing import Annotated

import typer

CONTEXT_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def command(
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
