"""Temporary changes to how a model runs. `overridden` makes them, and undoes them at the end.

A stock model has no switch for the forward pass of a norm, an MLP or a linear layer, and a hook
cannot skip one. New modules would rename weights or lose the hooks that shard them, and a lasting
change would reach the user's own calls. So a module's `forward` is shadowed for just one block.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from thinkrl.models.attention.interface import active_attention, use_attention

Forwards = dict[nn.Module, Callable[..., Any]]


@contextmanager
def overridden(changes: Iterable[tuple[object, str, object]]) -> Iterator[None]:
    """Set an instance attribute for each `(owner, name, value)`, for the length of the block."""
    entries = [(vars(owner), name, value) for owner, name, value in changes]
    originals = [(own, name, own[name]) for own, name, _ in entries if name in own]
    for own, name, value in entries:
        own[name] = value
    try:
        yield
    finally:
        for own, name, _ in entries:
            own.pop(name, None)
        for own, name, value in originals:
            own[name] = value


def forwards_replaced(forwards: Forwards) -> AbstractContextManager[None]:
    """Give modules other forward passes."""
    return overridden((module, "forward", forward) for module, forward in forwards.items())


def dropout_off(model: nn.Module) -> AbstractContextManager[None]:
    """Put the model in eval mode, which also reaches dropout that is a number and not a module."""
    return overridden((module, "training", False) for module in model.modules() if module.training)


def checkpointable_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers that transformers marks as units of gradient checkpointing."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def checkpointed_layers(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Recompute each layer's activations in the backward pass instead of storing them.

    transformers' own switch works only in training mode, which would turn dropout on.
    """
    layers = checkpointable_layers(model)
    return forwards_replaced({m: checkpointed(m.forward, m, model.config) for m in layers})


def checkpointed(forward: Callable[..., Any], layer: nn.Module, config: Any) -> Callable[..., Any]:
    """Wrap `forward` to run again in the backward pass, with the modules in `layer` as at first."""

    def call(*args: Any, **kwargs: Any) -> Any:
        attention, limit = active_attention.get(), torch._dynamo.config.recompile_limit
        inner = (module for module in layer.modules() if module is not layer)
        replaced = {module: module.forward for module in inner if "forward" in vars(module)}

        def run(*inputs: Any) -> Any:
            # The second call comes in the backward pass, after the caller's blocks have ended.
            with (
                dropout_off(layer),
                use_attention(config, attention),
                forwards_replaced(replaced),
                torch._dynamo.config.patch(recompile_limit=limit),
            ):
                return forward(*inputs, **kwargs)

        return checkpoint(run, *args, use_reentrant=False)

    return call
