"""Choosing, for each kind of attention layer, what computes it over a prefix tree."""

import torch
from torch import Tensor

from thinkrl.models.attention.flash import FlashTreeAttention, find_kernel
from thinkrl.models.attention.interface import Attention, AttentionKind, AttentionOptions
from thinkrl.models.attention.masked import MaskedAttention
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.attention.spans import SpanAttention


class TreeAttention:
    """Each node attends to itself and its ancestors: on a fused kernel if one suits the layer.

    Args:
        tree: The packed sequences.
        dtype: The precision of the run's matmuls.
    """

    def __init__(self, tree: PrefixTree, dtype: torch.dtype) -> None:
        self._tree, self._dtype = tree, dtype
        self._chosen: dict[AttentionKind, Attention] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        kind = AttentionKind.of(query, key, value, options)
        if kind not in self._chosen:
            self._chosen[kind] = self._choose(kind)
        return self._chosen[kind](query, key, value, options)

    def _choose(self, kind: AttentionKind) -> Attention:
        tree, device = self._tree, self._tree.positions.device
        window = kind.window if kind.window and kind.window < tree.nodes.shape[1] else None
        if kernel := find_kernel(device, self._dtype, kind):
            return FlashTreeAttention(tree, kernel, self._dtype, window=window)
        if window is None and SpanAttention.suits(device, kind):
            return SpanAttention(tree)
        return MaskedAttention(tree, window=window)
