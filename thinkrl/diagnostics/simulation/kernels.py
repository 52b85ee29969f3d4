"""Stand-ins for the operators that CUDA has and the CPU lacks, from their documented contracts."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten

_HALF_PRECISIONS = (torch.bfloat16, torch.float16)


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise RuntimeError(f"A CUDA kernel would refuse this: {fault}.")


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None) -> Any:
    """Return the output and the log-sum-exp for `[..., H, N, D]` states, in float32."""
    scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5) + bias
    return scores.softmax(-1) @ value.float(), scores.logsumexp(-1)


def _attend_by_sequence(
    states: tuple[Tensor, Tensor, Tensor], offsets: tuple[Tensor, Tensor], **options: Any
) -> tuple[Tensor, Tensor]:
    query, key, value = (part.transpose(0, 1) for part in states)
    key, value = (part.repeat_interleave(len(query) // len(key), 0) for part in (key, value))
    window, results = options.get("window_size_left"), []
    for (a, b), (c, d) in zip(*(pairwise(ends.tolist()) for ends in offsets), strict=True):
        # The causal mask is aligned to the last key.
        age = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
        hidden = (age < 0) | (age > (d if window is None else window))
        bias = torch.zeros(age.shape).masked_fill(hidden, -torch.inf)
        parts = query[:, a:b], key[:, c:d], value[:, c:d]
        results.append(_attend(*parts, bias, options.get("scale")))
    output, lse = (torch.cat(parts, 1) for parts in zip(*results, strict=True))
    return output.transpose(0, 1).to(query.dtype).contiguous(), lse


def _flash_forward(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    query_offsets, key_offsets, longest_query, longest_key, dropout, is_causal, _ = args
    _require(query.dtype == key.dtype == value.dtype in _HALF_PRECISIONS, "not half precision")
    _require(query.shape[2] == key.shape[2] == value.shape[2] <= 256, "the heads' sizes")
    _require(query.shape[2] % 8 == 0, "a head size that is no multiple of 8")
    _require(all(s.stride(-1) == 1 for s in (query, key, value)), "a strided last dimension")
    _require(query_offsets.dtype == key_offsets.dtype == torch.int32, "offsets that are not int32")
    is_long_enough = longest_query >= query_offsets.diff().max()
    _require(is_long_enough and longest_key >= key_offsets.diff().max(), "too short a maximum")
    if dropout or not is_causal:
        raise NotImplementedError("Only causal flash attention without dropout is simulated.")
    output, lse = _attend_by_sequence((query, key, value), (query_offsets, key_offsets), **options)
    seeds = (torch.zeros(size, dtype=torch.uint64) for size in ((2,), ()))
    return output, lse, *seeds, query.new_empty(0)


def _flash_backward(gradient: Tensor, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    states, offsets = args[:3], args[5:7]
    return _gradients(lambda *s: _attend_by_sequence(s, offsets, **options)[0], states, gradient)


def _efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, *_: Any, scale: float | None = None
) -> tuple[Tensor, ...]:
    _require(query.dtype == key.dtype == value.dtype == bias.dtype, "differing dtypes")
    _require(query.shape[1] == key.shape[1], "grouped heads")
    _require(bias.shape == (*query.shape[:3], key.shape[2]), "a bias that would broadcast")
    _require(all(s.stride(-1) == 1 for s in (query, key, value, bias)), "a strided last dimension")
    rows = zip(bias.shape[:3], bias.stride()[:3], strict=True)
    _require(all(size == 1 or stride % 8 == 0 for size, stride in rows), "an unaligned bias")
    output, lse = _attend(query, key, value, bias, scale)
    # The kernel works in [B, N, H, D], and pads the log-sum-exp to a multiple of 32 queries.
    output = output.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    lse = torch.nn.functional.pad(lse, (0, -lse.shape[2] % 32), value=torch.inf)
    return output, lse, *(torch.zeros((), dtype=torch.long) for _ in range(2))


def _gradients(
    function: Callable[..., Tensor], inputs: tuple[Tensor, ...], gradient: Tensor
) -> tuple[Tensor, ...]:
    """A kernel runs below autograd, which has to be let in again."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, keys), torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(function(*leaves), leaves, gradient)


def _histogram(values: Tensor, *args: Any) -> Tensor:
    """CUDA's also takes integers."""
    return torch.histc(values.double(), *args).to(values.dtype)


def _embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, *args: Any) -> Any:
    """CUDA's also returns each index's bag, where the CPU's leaves that out."""
    _require(
        all(w.dtype == weight.dtype for w in args if isinstance(w, Tensor)), "differing dtypes"
    )
    output, *_ = aten._embedding_bag_forward_only(weight, indices, offsets, *args)
    return output, torch.zeros_like(indices), torch.zeros_like(offsets), offsets.new_empty(0)


def _batched_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Sum in float32, as CUDA does. A CPU without half-precision units is far slower otherwise."""
    _require(left.dtype == right.dtype, "bmm takes operands of one dtype")
    wide = torch.float32 if left.dtype in _HALF_PRECISIONS else left.dtype
    return torch.bmm(left.to(wide), right.to(wide)).to(left.dtype)


STAND_INS: dict[OpOverload, Callable[..., Any]] = {
    aten._flash_attention_forward.default: _flash_forward,
    aten._flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient_attention,
    aten._embedding_bag_forward_only.default: _embedding_bag,
    aten.histc.default: _histogram,
    aten.bmm.default: _batched_matmul,
    **{
        operator: torch._decomp.decomposition_table[operator]
        for operator in (aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default)
    },
}
"""What computes each operator from CPU tensors."""


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `scaled_dot_product_attention` with the scores in memory only where CUDA would."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(
            ~attn_mask, -torch.inf
        )
    takes_groups = attn_mask is None and query.dtype in _HALF_PRECISIONS
    is_fused = query.ndim == 4 and key.shape == value.shape and not dropout_p
    is_fused &= attn_mask is None or not attn_mask.requires_grad
    states = query, key, value
    if is_fused and (takes_groups or query.shape[1] == key.shape[1]):
        # It allocates as CUDA's kernels do, and has a backward pass.
        kernel = aten._scaled_dot_product_flash_attention_for_cpu
        output: Tensor = kernel(*states, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
        return output
    output, _ = aten._scaled_dot_product_attention_math(
        *states, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return cast(Tensor, output)
