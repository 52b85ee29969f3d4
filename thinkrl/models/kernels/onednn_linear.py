"""Float32 matmuls on a CPU, by the library that is faster there.

torch multiplies with MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, which torch also
holds, uses it, and is a tenth faster on Zen 4 and twice as fast on Zen 5. The choice follows from
the processor and not from a timing, so that a run repeats bit for bit.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

# With fewer weights, the call costs more than it saves.
_LEAST_WEIGHTS = 2**16


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias`, outside autograd. `weight` may be a transposed view."""
    if not _takes_onednn(inputs, weight):
        return nn.functional.linear(inputs, weight, bias)
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output


def faster_linears(model: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    """Return another forward pass for each linear layer that oneDNN runs faster."""
    layers = large_linears(model) if _prefers_onednn() else []
    return {layer: partial(_forward, layer) for layer in layers}


def large_linears(model: nn.Module) -> list[nn.Linear]:
    """Return the layers that oneDNN can run and is worth calling for, unless others patch them."""
    return [
        layer
        for layer in model.modules()
        if type(layer) is nn.Linear
        and ("forward" not in vars(layer) or getattr(layer.forward, "func", None) is _forward)
        and _is_large(layer.weight)
    ]


@cache
def _prefers_onednn() -> bool:
    # Only AMD's processors have SSE4a.
    is_amd = torch.cpu.get_capabilities().get("sse4a", False)
    return bool(is_amd) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _is_large(weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and weight.numel() >= _LEAST_WEIGHTS
        and torch.backends.mkldnn.is_available()
    )


def _takes_onednn(inputs: Tensor, weight: Tensor) -> bool:
    return (
        _is_large(weight)
        and _prefers_onednn()
        and inputs.numel() > 0
        and not torch.is_autocast_enabled("cpu")
    )


def _forward(layer: nn.Linear, hidden: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    if not _takes_onednn(hidden, weight):
        return nn.functional.linear(hidden, weight, bias)
    if not torch.is_grad_enabled():
        return linear(hidden, weight, bias)
    # The inputs are saved first and the values filled in afterwards, as in torch's own layer:
    # checkpointing stops computing again at the last saved tensor, and so skips this matmul.
    output: Tensor = _Gradients.apply(hidden, weight, bias)  # type: ignore[no-untyped-call]
    with torch.no_grad():
        output.data = linear(hidden, weight, bias)
    return output


class _Gradients(torch.autograd.Function):
    """A linear layer's backward pass. Its output has the right shape, but no values yet."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A frozen weight, as under an adapter, has no use for the input.
        ctx.save_for_backward(hidden if weight.requires_grad else None, weight)
        return hidden.new_empty(*hidden.shape[:-1], len(weight))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        of_hidden, of_weight, of_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            linear(grad, weight.T) if of_hidden else None,
            linear(rows.T, hidden.reshape(len(rows), -1).T) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )
