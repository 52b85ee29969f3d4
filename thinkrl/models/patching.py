"""Temporary changes to how a model runs. Each is undone when its block ends."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from thinkrl.models.attention.interface import active_attention, use_attention
from thinkrl.models.kernels.compiling import compiled_blocks, is_compiling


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
def forwards_replaced(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Give modules other forward passes. No module is replaced, so no weight is renamed."""
    originals = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, original in originals.items():
            del vars(module)["forward"]
            if original is not None:
                vars(module)["forward"] = original


def checkpointed_layers(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Recompute each layer's activations in the backward pass instead of storing them.

    transformers' own switch works only in training mode, which would turn dropout on.
    """
    return forwards_replaced(
        {
            layer: partial(run_checkpointed, layer, model.config, layer.forward)
            for layer in checkpointable_layers(model)
        }
    )


def run_checkpointed(
    layer: nn.Module,
    config: PreTrainedConfig,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call `forward` now, and again in the backward pass with the modules in `layer` as now."""
    attention, was_compiling = active_attention(), is_compiling()
    inner = (module for module in layer.modules() if module is not layer)
    replaced = {module: module.forward for module in inner if "forward" in vars(module)}

    def run(*inputs: Any) -> Any:
        # The second call comes in the backward pass, after the caller's blocks have ended.
        with (
            dropout_off(layer),
            use_attention(config, attention),
            forwards_replaced(replaced),
            compiled_blocks(layer) if was_compiling else nullcontext(),
        ):
            return forward(*inputs, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)
