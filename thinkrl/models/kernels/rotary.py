"""Rotary position embeddings (arXiv 2104.09864) by one C kernel, where transformers runs sixteen.

Its attention layers call a function of their file, so there is no module to replace. A layer's
`forward` is therefore run with that one name bound anew, and the file is left as it is.
"""

import inspect
from collections.abc import Callable, Iterable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from thinkrl.models.kernels import native
from thinkrl.models.patching import Forwards

_NAME = "apply_rotary_pos_emb"
_Rotation = Callable[..., tuple[Tensor, Tensor]]


def with_fused_rotary(layers: Iterable[nn.Module]) -> Forwards:
    """Return a forward pass, for use without a KV cache, for each attention layer that suits."""
    return {
        layer: partial(forward, layer)
        for layer in layers
        if "forward" not in vars(layer) and (forward := _rebound(type(layer).forward))
    }


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return `states * cos + rotate_half(states) * sin`, for `[1, H, N, D]` and `[1, N, D]`."""
    if not torch.is_grad_enabled():
        return _rotate(states, cos, sin, is_transposed=False)
    output: Tensor = _Rotary.apply(states, cos, sin)  # type: ignore[no-untyped-call]
    return output


@cache
def _rebound(forward: Callable[..., Any]) -> Callable[..., Any] | None:
    plain = inspect.unwrap(forward, stop=lambda wrapper: not _is_dispensable(wrapper))
    if not inspect.isfunction(plain) or _NAME not in plain.__code__.co_names:
        return None
    if (own := plain.__globals__.get(_NAME)) is None or not _is_usual(own):
        return None
    names = plain.__globals__ | {_NAME: partial(_rotate_both, own)}
    copy = FunctionType(plain.__code__, names, None, plain.__defaults__, plain.__closure__)
    copy.__kwdefaults__ = plain.__kwdefaults__
    return copy


def _is_dispensable(wrapper: Callable[..., Any]) -> bool:
    """Whether it only renames the KV cache's argument, or offers the Hub's rotary kernel."""
    module = getattr(wrapper, "__globals__", {}).get("__name__", "")
    return bool(module == "transformers.utils.deprecation" or module.startswith("kernels."))


@torch.no_grad()
def _is_usual(own: _Rotation) -> bool:
    """Whether a model's function is this one. Some pair neighbouring features instead of halves."""
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    query, key, cos, sin = draw(1, 4, 3, 8), draw(1, 2, 3, 8), draw(1, 3, 8), draw(1, 3, 8)
    try:
        pairs = zip(own(query, key, cos, sin), (query, key), strict=True)
        return all(
            theirs.allclose(x * cos + torch.cat([-x[..., 4:], x[..., :4]], 3) * sin, atol=1e-5)
            for theirs, x in pairs
        )
    except (TypeError, RuntimeError, ValueError, IndexError):
        return False


def _rotate_both(own: _Rotation, *tensors: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    if len(tensors) == 4 and not options and native.takes(*tensors):
        query, key, cos, sin = tensors
        shape = query.shape[:1] + query.shape[2:]
        is_whole = cos.shape == sin.shape == shape == key.shape[:1] + key.shape[2:]
        is_fixed = not (cos.requires_grad or sin.requires_grad)
        if is_whole and is_fixed and len(shape) == 3 and shape[2] % 2 == 0:
            return rotate(query, cos, sin), rotate(key, cos, sin)
    return own(*tensors, **options)


def _rotate(states: Tensor, cos: Tensor, sin: Tensor, *, is_transposed: bool) -> Tensor:
    batch, heads, tokens, size = states.shape
    output, sizes = native.empty(batch, tokens, heads, size), (batch * tokens, heads, size)
    native.call("rotary", states.transpose(1, 2), cos, sin, output, *sizes, is_transposed)
    return output.transpose(1, 2)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        # Detached, as autograd forbids changing a view in place that a function has returned.
        return _rotate(states, cos, sin, is_transposed=False).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _rotate(grad, *ctx.saved_tensors, is_transposed=True), None, None
