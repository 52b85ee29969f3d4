"""Temporary changes to how a model runs. Each is undone when its block ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from thinkrl.models.attention import active_attention, use_attention
from thinkrl.models.compiling import compiled_blocks, is_compiling


@contextmanager
def dropout_off(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, which also reaches dropout that is a number and not a module."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def checkpointable_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers that transformers marks as units of activation checkpointing."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


@contextmanager
def checkpointed_layers(model: PreTrainedModel) -> Iterator[None]:
    """Recompute each layer's activations in the backward pass instead of storing them.

    transformers' own switch works only in training mode, which would turn dropout on.
    """
    originals = {layer: vars(layer).get("forward") for layer in checkpointable_layers(model)}
    for layer in originals:
        vars(layer)["forward"] = partial(_run_checkpointed, layer, layer.forward, model.config)
    try:
        yield
    finally:
        for layer, original in originals.items():
            del vars(layer)["forward"]
            if original is not None:
                vars(layer)["forward"] = original


def _run_checkpointed(
    layer: nn.Module,
    forward: Callable[..., Any],
    config: PreTrainedConfig,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    attention, was_compiling = active_attention(), is_compiling()

    def run(*inputs: Any) -> Any:
        # The second call comes in the backward pass, after the caller's blocks have ended.
        compiling = compiled_blocks(layer) if was_compiling else nullcontext()
        with dropout_off(layer), use_attention(config, attention), compiling:
            return forward(*inputs, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)
