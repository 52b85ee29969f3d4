"""RMSNorm and SwiGLU on a CPU, in few passes over memory and without temporaries that stay gaps.

torch aligns its tensors, and glibc then cannot give a freed block to a tensor of the same size.
So each temporary that is as large as the stored activations would leave a lasting gap between them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# With so many more elements, a freed block has room for an aligned tensor of the usual size.
_SLACK = 256


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise `[..., hidden]` (arXiv 1910.07467). Only the input and a scale a row are stored."""
    output: Tensor = _RMSNorm.apply(hidden, weight, eps)  # type: ignore[no-untyped-call]
    return output


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up` (arXiv 2002.05202). Only the inputs are stored."""
    output: Tensor = _SwiGLU.apply(gate, up)  # type: ignore[no-untyped-call]
    return output


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        norms = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
        scale: Tensor = norms.square_().div_(hidden.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, scale = ctx.saved_tensors
        products = (grad * hidden).reshape(-1, len(weight))
        grad_weight = scale.flatten() @ products if ctx.needs_input_grad[1] else None
        along = (products @ weight).view_as(scale) * scale.square() / len(weight)
        return (grad * weight).addcmul_(hidden, along, value=-1).mul_(scale), grad_weight, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        output = gate.new_empty(gate.numel() + _SLACK).resize_(gate.shape)
        torch.ops.aten.silu.out(gate, out=output)
        return output.mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = grad * up
        torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, torch.nn.functional.silu(gate).mul_(grad)
