"""Attention over a prefix tree in masked blocks, which serves any device and any kind of layer."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from thinkrl.models.attention.interface import (
    AttentionOptions,
    additive_mask,
    apply_sinks,
    attend_unfused,
)
from thinkrl.models.attention.packing import PrefixTree

_CPU_BLOCK, _GPU_BLOCK = 192, 1024
_MAX_STORED_KEYS_IN_BLOCKS = 12
# A GPU's fused attention wants heads, and the rows of a mask, in such multiples.
_ALIGNMENT = 8


class MaskedAttention:
    """Each node of a prefix tree attends to itself and its ancestors.

    A dense mask would be quadratic in the pack. So queries go in blocks: in depth-first order, a
    block can only see itself and the ancestors of its first node. A block with many keys stores
    nothing for the backward pass and is computed again, which keeps memory linear in the pack.
    No key beyond the `window` is read.
    """

    def __init__(
        self, tree: PrefixTree, block_size: int | None = None, *, window: int | None = None
    ) -> None:
        self._ends, self._positions, self._window = tree.subtree_ends, tree.positions, window
        self._on_cpu = self._ends.device.type == "cpu"
        self._block_size = block_size or (_CPU_BLOCK if self._on_cpu else _GPU_BLOCK)
        nodes = torch.arange(len(self._ends), device=self._ends.device)
        self._queries = nodes.split(self._block_size)
        self._keys = [torch.cat([self._earlier_keys(nodes, q), q]) for q in self._queries]
        has_large_block = any(map(self._is_large, range(len(self._keys))))
        self._is_gathered = window is not None and not has_large_block
        self._masks: dict[int, Tensor] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        outputs = []
        keys, values = self._for_each_block(key), self._for_each_block(value)
        for block, queries in enumerate(query.split(self._block_size, dim=2)):
            attend = partial(self._attend, block, queries, keys[block], values[block], options)
            if torch.is_grad_enabled() and (options.softcap or self._is_large(block)):
                outputs.append(checkpoint(attend, use_reentrant=False))
            else:
                outputs.append(attend())
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)

    def _for_each_block(self, states: Tensor) -> Sequence[Tensor]:
        """Gather small windows at once, as each gather's backward pass fills a whole pack."""
        if not self._is_gathered:
            return [states] * len(self._keys)
        gathered = states.index_select(2, torch.cat(self._keys))
        return torch.split(gathered, [len(keys) for keys in self._keys], dim=2)

    def _earlier_keys(self, nodes: Tensor, block: Tensor) -> Tensor:
        ancestors = nodes[(nodes < block[0]) & (block[0] < self._ends)]
        if self._window is None:
            return ancestors
        # An ancestor's descendants fill the start of the block, and the shallowest is the nearest.
        last = (self._ends[ancestors] - block[0]).clamp(max=len(block)) - 1
        nearest = self._positions[block].cummin(0).values[last]
        return ancestors[nearest - self._positions[ancestors] < self._window]

    def _is_large(self, block: int) -> bool:
        return len(self._keys[block]) > _MAX_STORED_KEYS_IN_BLOCKS * self._block_size

    def _attend(
        self, block: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        if not self._is_gathered:
            key, value = (states.index_select(2, self._keys[block]) for states in (key, value))
        if options.softcap or not self._on_cpu:
            # CUDA's fused kernels take a mask or grouped heads, but not both.
            repeats = query.shape[1] // key.shape[1]
            key, value = (states.repeat_interleave(repeats, dim=1) for states in (key, value))
        mask, sinks, size = self._mask(block, query.dtype), options.sinks, value.shape[3]
        if options.softcap:
            output, lse = attend_unfused(query, key, value, mask, options)
            return output if sinks is None else apply_sinks(output, lse, sinks[:, None, None])
        if sinks is not None:
            query, key, value, mask = _with_sink_key(query, key, value, mask, sinks / options.scale)
        return nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask=mask, scale=options.scale, enable_gqa=self._on_cpu
        )[..., :size]

    def _mask(self, block: int, dtype: torch.dtype) -> Tensor:
        if block in self._masks:
            return self._masks[block]
        queries, keys = self._queries[block][:, None], self._keys[block]
        visible = (keys <= queries) & (queries < self._ends[keys])
        if self._window is not None:
            visible &= self._positions[queries] - self._positions[keys] < self._window
        # Additive, as torch would otherwise convert a boolean mask, and store it, in every layer.
        mask = additive_mask(visible, dtype)
        if not self._is_large(block):
            self._masks[block] = mask
        return mask


def _with_sink_key(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, sinks: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Add a key without a value, whose dot product with each head's queries is that head's sink.

    The fused kernels know nothing of sinks, and give no gradient for a softmax's denominator.
    """
    added = sinks.to(query.dtype)[None, :, None, None].expand(-1, -1, query.shape[2], _ALIGNMENT)
    key, value = (nn.functional.pad(states, (0, _ALIGNMENT, 0, 1)) for states in (key, value))
    key[:, :, -1, -1].fill_(1)
    return torch.cat([query, added], dim=3), key, value, nn.functional.pad(mask, (0, 1))
