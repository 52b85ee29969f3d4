"""RMSNorm and SwiGLU by the C kernels. Their outputs need not be stored for the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from thinkrl.models.kernels import native

# The weight's gradient is summed in so many parts, whatever the number of threads.
_PARTS = 32


class Recomputation(NamedTuple):
    """How to get a tensor again, cheaply, from others that are stored in any case."""

    function: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Recomputation":
        """Return that of a norm's or SwiGLU's output. Any other tensor is its own input."""
        known: Recomputation | None = getattr(tensor, "_recomputation", None)
        return known if known and not tensor._version else cls(Tensor.detach, (tensor,))

    def note_on(self, tensor: Tensor) -> Tensor:
        """Let `of` find it."""
        vars(tensor)["_recomputation"] = self
        return tensor


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise `[..., width]`, and scale by `[width]` (arXiv 1910.07467)."""
    if not torch.is_grad_enabled():
        return _rms_norm(hidden, weight, eps)
    output = _RMSNorm.apply(hidden, weight, eps)  # type: ignore[no-untyped-call]
    # A copy, as sharding may have freed the norm's weight by then.
    inputs = hidden, weight.detach().clone()
    return Recomputation(partial(_rms_norm, eps=eps), inputs).note_on(output)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up` (arXiv 2002.05202), for two tensors of one shape."""
    if not torch.is_grad_enabled():
        return _swiglu(gate, up)
    output = _SwiGLU.apply(gate, up)  # type: ignore[no-untyped-call]
    return Recomputation(_swiglu, (gate, up)).note_on(output)


def _rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    output, width = native.empty(*hidden.shape), hidden.shape[-1]
    native.call("rms_norm", hidden, weight, output, hidden.numel() // width, width, eps)
    return output


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    output = native.empty(*gate.shape)
    native.call("swiglu", gate, up, output, gate.numel())
    return output


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.eps = eps
        return _rms_norm(hidden, weight, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (hidden, weight), width = ctx.saved_tensors, grad.shape[-1]
        grad_hidden, parts = native.empty(*grad.shape), grad.new_zeros(_PARTS, width)
        sizes = _PARTS, grad.numel() // width, width
        native.call("rms_norm_backward", grad, hidden, weight, grad_hidden, parts, *sizes, ctx.eps)
        return grad_hidden, parts.sum(0), None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _swiglu(gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        grads = native.empty(*grad.shape), native.empty(*grad.shape)
        native.call("swiglu_backward", grad, *ctx.saved_tensors, *grads, grad.numel())
        return grads
