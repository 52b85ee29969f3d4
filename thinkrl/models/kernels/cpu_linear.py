"""Float32 linear layers on a CPU: by the library that is faster there, and storing little.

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

from thinkrl.models.kernels import native
from thinkrl.models.kernels.accumulation import running_gradient
from thinkrl.models.kernels.elementwise import Recomputation

# With fewer weights, the call costs more than it saves.
_LEAST_WEIGHTS = 2**16


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias`, outside autograd. `weight` may be a transposed view."""
    if not _suits(inputs, weight):
        return nn.functional.linear(inputs, weight, bias)
    if _prefers_onednn():
        output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return output
    output = native.empty(*inputs.shape[:-1], len(weight))
    torch.mm(inputs.reshape(-1, inputs.shape[-1]), weight.T, out=output.view(-1, len(weight)))
    return output if bias is None else output.add_(bias)


def add_linear(total: Tensor, inputs: Tensor, weight: Tensor) -> None:
    """Add `inputs @ weight.T` to `total`. All three are matrices."""
    if _prefers_onednn() or not _suits(inputs, weight):
        total += linear(inputs, weight)
    else:
        total.addmm_(inputs, weight.T)


def faster_linears(model: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    """Return another forward pass for each of the `large_linears`, and for plain embeddings."""
    embeddings = (
        layer
        for layer in model.modules()
        if type(layer) is nn.Embedding and "forward" not in vars(layer) and _is_large(layer.weight)
        if layer.max_norm is None and not (layer.sparse or layer.scale_grad_by_freq)
    )
    linears = ((layer, partial(_forward, layer)) for layer in large_linears(model))
    return dict([*linears, *((layer, partial(_embed, layer)) for layer in embeddings)])


def large_linears(model: nn.Module) -> list[nn.Linear]:
    """Return the float32 layers on a CPU that are worth a kernel, unless others patch them."""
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
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(is_amd) and has_avx512 and torch.backends.mkldnn.is_available()


def _is_large(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LEAST_WEIGHTS


def _suits(inputs: Tensor, weight: Tensor) -> bool:
    # A wrong width is left to torch, whose error names the shapes, where oneDNN's does not.
    fits = inputs.numel() > 0 and inputs.shape[-1] == weight.shape[-1]
    return fits and _is_large(weight) and native.is_plain(inputs, weight)


def _embed(layer: nn.Embedding, token_ids: Tensor) -> Tensor:
    if not native.is_plain(layer.weight):
        return nn.Embedding.forward(layer, token_ids)
    padding = -1 if layer.padding_idx is None else layer.padding_idx
    output: Tensor = _Embedding.apply(layer.weight, token_ids, padding)  # type: ignore[no-untyped-call]
    return output


def _forward(layer: nn.Linear, hidden: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    if not _suits(hidden, weight):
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
        ctx.recompute, inputs = Recomputation.of(hidden)
        # A frozen weight, as under an adapter, has no use for the input.
        ctx.save_for_backward(weight, *(inputs if weight.requires_grad else ()))
        return hidden.new_empty_strided((*hidden.shape[:-1], len(weight)), (0,) * hidden.ndim)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *inputs = ctx.saved_tensors
        of_hidden, of_weight, of_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        grad_hidden, grad_weight = linear(grad, weight.T) if of_hidden else None, None
        if of_weight:
            hidden = ctx.recompute(*inputs).reshape(len(rows), -1)
            if (total := running_gradient(weight)) is None:
                grad_weight = linear(rows.T, hidden.T)
            else:
                add_linear(total, rows.T, hidden.T)
        return grad_hidden, grad_weight, rows.sum(0) if of_bias else None


class _Embedding(torch.autograd.Function):
    """The padding token's row gets no gradient, as in torch's own layer."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, token_ids: Tensor, padding: int) -> Tensor:
        ctx.save_for_backward(weight, token_ids)
        ctx.padding = padding
        return nn.functional.embedding(token_ids, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        weight, token_ids = ctx.saved_tensors
        is_trained, total = token_ids != ctx.padding, running_gradient(weight)
        summed = torch.zeros_like(weight) if total is None else total
        summed.index_add_(0, token_ids[is_trained], grad[is_trained])
        return summed if total is None else None, None, None
