"""Attention over a prefix tree on a CPU, one span of keys at a time.

In depth-first order, the queries that see a span of keys directly follow its start. So every call
of the kernel takes plain slices, and a shared prompt's keys are neither copied nor masked.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from thinkrl.models.attention.interface import AttentionOptions, additive_mask
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.kernels.head import at_least_float32

# The kernels behind scaled_dot_product_attention, which itself hides the softmax's denominator.
_attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_attend_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class _Span(NamedTuple):
    """Some keys, and the queries that see any of them. Without a mask, the span is causal."""

    keys: slice
    queries: slice
    mask: Tensor | None


class SpanAttention:
    """Each node of a prefix tree attends to itself and its ancestors, as in `MaskedAttention`.

    It stores only its inputs and its output for the backward pass. Each call has a fixed cost, so
    short runs without a branch are joined into masked spans of up to `span_size` keys.
    """

    def __init__(self, tree: PrefixTree, span_size: int = 96) -> None:
        self._spans = list(_spans(tree.subtree_ends, span_size))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """See `Attention`. Any window must be longer than the sequences."""
        output: Tensor = _OverSpans.apply(  # type: ignore[no-untyped-call]
            query, key, value, options.sinks, options.scale, self._spans
        )
        return output


def _spans(ends: Tensor, span_size: int) -> Iterator[_Span]:
    # Nodes with the same last descendant have no branch between them.
    runs = ends.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
    cuts = [0]
    for start, stop in pairwise([0, *runs]):
        if start > cuts[-1] and stop - cuts[-1] > span_size:
            cuts.append(start)
    for start, stop in pairwise([*cuts, len(ends)]):
        own, mask = ends[start:stop], None
        last = int(own.max())
        if (own != last).any():
            queries = torch.arange(start, last)[:, None]
            mask = (torch.arange(start, stop) <= queries) & (queries < own)
        yield _Span(slice(start, stop), slice(start, last), mask)


def _options(span: _Span, dtype: torch.dtype, scale: float) -> dict[str, Any]:
    mask = None if span.mask is None else additive_mask(span.mask, dtype)
    return {"dropout_p": 0.0, "is_causal": mask is None, "attn_mask": mask, "scale": scale}


class _OverSpans(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        scale: float,
        spans: Sequence[_Span],
    ) -> Tensor:
        # The kernel reads the last dimension as dense without checking.
        query, key, value = (s if s.stride(3) == 1 else s.contiguous() for s in (query, key, value))
        output = at_least_float32(query.new_zeros(query.transpose(1, 2).shape)).transpose(1, 2)
        lse = output.new_full(output.shape[:3], -torch.inf)
        if sinks is not None:
            # A sink is a span of one key, whose value is 0.
            lse[:] = sinks[:, None]
        for span in spans:
            rows, columns = span.queries, span.keys
            states = query[:, :, rows], key[:, :, columns], value[:, :, columns]
            part, part_lse = _attend(*states, **_options(span, query.dtype, scale))
            # A softmax over several sets of keys is their softmaxes, merged by log-sum-exp.
            share = (part_lse - lse[:, :, rows]).sigmoid()
            output[:, :, rows].lerp_(part.to(output.dtype), share[..., None])
            lse[:, :, rows] = lse[:, :, rows].logaddexp(part_lse)
        output = output.to(query.dtype).transpose(1, 2)
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        ctx.options = scale, spans
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, lse = ctx.saved_tensors
        scale, spans = ctx.options
        output, grad_output = output.transpose(1, 2), grad_output.contiguous().transpose(1, 2)
        # The kernel gives each key head to one thread, and there are too few to divide evenly.
        repeats = query.shape[1] // key.shape[1]
        grad_query = at_least_float32(torch.zeros_like(query))
        grad_key, grad_value = torch.empty_like(key), torch.empty_like(value)
        for span in spans:
            rows, columns = span.queries, span.keys
            # Given the whole softmax's output and log-sum-exp, it returns this span's terms.
            of_query, of_key, of_value = _attend_backward(
                grad_output[:, :, rows],
                query[:, :, rows],
                *(states[:, :, columns].repeat_interleave(repeats, 1) for states in (key, value)),
                output[:, :, rows],
                lse[:, :, rows],
                **_options(span, query.dtype, scale),
            )
            grad_query[:, :, rows] += of_query
            grad_key[:, :, columns] = of_key.unflatten(1, (-1, repeats)).sum(2)
            grad_value[:, :, columns] = of_value.unflatten(1, (-1, repeats)).sum(2)
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            along = (at_least_float32(grad_output) * output).sum(3)
            grad_sinks = -((sinks[:, None] - lse).exp() * along).sum((0, 2)).to(sinks.dtype)
        return grad_query.to(query.dtype), grad_key, grad_value, grad_sinks, None, None
