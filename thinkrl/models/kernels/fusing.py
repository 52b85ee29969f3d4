"""Cheaper forward passes, with the same results, for the norms and MLPs of stock models.

A block qualifies by what its class computes on a probe, and not by the model's name.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from thinkrl.models.kernels.compiling import compilable_blocks
from thinkrl.models.patching import forwards_replaced

Forward = Callable[[Any, Tensor], Tensor]

# Fewer activations than this are not worth the bookkeeping of computing them again.
_LEAST_RECOMPUTED = 2**16


def cheaper_forwards(model: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    """Return another forward pass for each norm and each plain gated MLP."""
    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    for block in compilable_blocks(model):
        forward = _normalise if type(block).__name__.endswith("Norm") else _gate
        if _suits(forward, block):
            forwards[block] = partial(forward, block)
        elif forward is _normalise and not any(block.children()):
            forwards[block] = partial(_recompute, block)
    return forwards


def _normalise(norm: Any, hidden: Tensor) -> Tensor:
    """One kernel on a GPU, where transformers launches seven. It stores only its input."""
    weight = norm.weight
    if hidden.dtype != weight.dtype:
        return type(norm).forward(norm, hidden)  # type: ignore[no-any-return]

    def run(states: Tensor) -> Tensor:
        return nn.functional.rms_norm(states, weight.shape, weight, norm.variance_epsilon)

    return run(hidden) if hidden.is_cuda else _storing_nothing(run, hidden)


def _recompute(norm: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Run any other norm, such as Gemma's with `1 + weight`, by its own code."""
    run = partial(type(norm).forward, norm, **kwargs)
    return _storing_nothing(run, *args) if args else run()


def _gate(mlp: Any, hidden: Tensor) -> Tensor:
    """Store two of the four wide activations. The other two are element-wise, and so are cheap."""
    gate, up = mlp.gate_proj(hidden), mlp.up_proj(hidden)
    # It is computed again after the policy's block has ended, and must take the same way.
    as_now = {mlp.down_proj: mlp.down_proj.forward}

    def run(gate: Tensor, up: Tensor) -> Tensor:
        with forwards_replaced(as_now):
            output: Tensor = mlp.down_proj(mlp.act_fn(gate) * up)
        return output

    # Computing again stops once the last input is there, which is before the matrix product.
    return _storing_nothing(run, gate, up)


def _storing_nothing(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled() or inputs[0].numel() < _LEAST_RECOMPUTED:
        return function(*inputs)
    output: Tensor = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    return output


def _suits(forward: Forward, block: nn.Module) -> bool:
    if forward is _gate:
        parts = dict(block.named_children())
        is_plain = parts.keys() == {"gate_proj", "up_proj", "down_proj", "act_fn"}
        # An adapter's dropout is off only while the policy runs, and not in the backward pass.
        if not is_plain or type(parts["down_proj"]) is not nn.Linear:
            return False
    kind: Any = type(block)
    return _agree(kind, kind.forward, forward)


@cache
@torch.no_grad()
def _agree(kind: Any, own: Forward, other: Forward) -> bool:
    """Run a class's own code on a stand-in, which lacks any setting of its own, such as a clamp."""
    hidden = torch.linspace(-40, 50, 24, device="cpu").view(1, 3, 8)
    block = kind.__new__(kind)
    nn.Module.__init__(block)
    block.weight, block.variance_epsilon = hidden[0, 0], 100.0
    block.gate_proj, block.up_proj, block.act_fn = torch.neg, torch.cos, torch.abs
    block.down_proj = nn.AvgPool1d(2, stride=1)
    try:
        return torch.allclose(own(block, hidden), other(block, hidden), atol=1e-5)
    except (TypeError, AttributeError, RuntimeError, ValueError):
        return False
