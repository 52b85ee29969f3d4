"""Attention over a prefix tree by a C kernel, which reads the mask off the tree as it goes."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from thinkrl.models.attention.interface import AttentionKind, AttentionOptions
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.kernels import native

# The kernel keeps a few panels of this many features on each thread's stack.
_LARGEST_HEAD = 512


def suits_cpu_flash(kind: AttentionKind, states: Tensor) -> bool:
    """Whether the kernel computes this kind of layer, whose queries, keys or values are given."""
    (_, size), keys, values = kind.heads
    is_even = keys == values and keys[1] == size and size % 32 == 0 and size <= _LARGEST_HEAD
    return is_even and not kind.softcap and native.takes(states)


class CpuFlashAttention:
    """Each node of a prefix tree attends to itself and its ancestors, as in `MaskedAttention`."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree.subtree_ends.long(), tree.positions.long()

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        (batch, heads, tokens, size), ends = query.shape, self._tree[0]
        if (batch, tokens, key.shape[2], value.shape[2]) != (1, *[len(ends)] * 3):
            raise ValueError("The queries and keys are not those of the tree.")
        states = (s.transpose(1, 2).contiguous() for s in (query, key, value))
        sinks = None if options.sinks is None else options.sinks.float()
        rest = *self._tree, tokens, heads, key.shape[1], size, options.window or 0, options.scale
        output: Tensor = _Flash.apply(*states, sinks, rest)  # type: ignore[no-untyped-call]
        return output


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, rest: Any
    ) -> Tensor:
        output, lse = native.empty(*query.shape), native.empty(*query.shape[:3])
        native.call("tree_attention", query, key, value, sinks, output, lse, *rest)
        ctx.save_for_backward(query, key, value, output, lse, sinks)
        ctx.rest = rest
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, sinks = ctx.saved_tensors
        # A thread takes one part of one key head at a time, and all should get as many.
        parts = (threads := torch.get_num_threads()) // math.gcd(threads, key.shape[2])
        of_query = native.empty(*query.shape)
        of_key, of_value = native.empty(parts, *key.shape), native.empty(parts, *key.shape)
        tensors = grad, query, key, value, output, lse, of_query, of_key, of_value
        native.call("tree_attention_backward", *tensors, parts, *ctx.rest)
        of_sinks = None
        if ctx.needs_input_grad[3]:
            of_sinks = -((sinks - lse).exp() * (grad * output).sum(3)).sum((0, 1))
        return of_query, of_key.sum(0), of_value.sum(0), of_sinks, None
