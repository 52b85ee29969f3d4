"""Attention for a prefill that goes on from cached prefixes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinkrl.models.attention.flash import Kernel, find_kernel
from thinkrl.models.attention.interface import (
    AttentionKind,
    AttentionOptions,
    additive_mask,
    apply_sinks,
)
from thinkrl.sampling.cache import PagedCache, Prefix, round_up
from thinkrl.sampling.decode_attention import attend_with_lse

# What one call of a kernel may gather from the cache, and without flash attention, may score.
_MOST_KEYS, _MOST_SCORES = 2**16, 2**22
_LEAST_QUERIES, _MOST_QUERIES = 64, 512
# A GPU's fused attention wants the rows of its mask to start at such multiples.
_ALIGNMENT = 16

_Call = Callable[[Tensor, Tensor, Tensor, AttentionOptions], Tensor]
"""Takes all the queries `[N, H, D]`, and a pool's keys and values `[tokens, Hkv, D]`. It returns
`[n, H, D]` for its own queries."""


class _Block(NamedTuple):
    """Consecutive queries of a sequence, and the places of their keys, which end with their own."""

    queries: range
    keys: NDArray[np.int64]


class ContinuingAttention:
    """An `Attention` over each prefix's next `counts` tokens, which must be in the cache by now."""

    def __init__(
        self, cache: PagedCache, prefixes: Sequence[Prefix], counts: Sequence[int]
    ) -> None:
        self._cache, self._layers = cache, iter(cache.layout.layers)
        self._prefixes, self._counts = prefixes, counts
        self._plans: dict[tuple[int, Kernel | None], tuple[list[_Call], Tensor]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        layer = next(self._layers)
        kernel = find_kernel(key.device, key.dtype, AttentionKind.of(query, key, value, options))
        if (layer.pool, kernel) not in self._plans:
            self._plans[layer.pool, kernel] = self._plan(layer.pool, kernel, key.device)
        calls, order = self._plans[layer.pool, kernel]
        keys, values = (pages.flatten(0, 1) for pages in self._cache.keys_and_values(layer))
        outputs = [call(query[0].transpose(0, 1), keys, values, options) for call in calls]
        return torch.cat(outputs).index_select(0, order)[None]

    def _plan(
        self, pool: int, kernel: Kernel | None, device: torch.device
    ) -> tuple[list[_Call], Tensor]:
        """Return the calls, and where each query is in their outputs."""
        groups = list(_groups(self._blocks(pool, kernel is None), is_padded=kernel is None))
        calls = [_flash(kernel, g, device) if kernel else _masked(g, device) for g in groups]
        queries = np.concatenate([block.queries for group in groups for block in group])
        return calls, torch.as_tensor(queries.argsort(), device=device)

    def _blocks(self, pool: int, is_masked: bool) -> Iterator[_Block]:
        firsts = accumulate(self._counts, initial=0)
        for prefix, count, first in zip(self._prefixes, self._counts, firsts, strict=False):
            fitting = max(_LEAST_QUERIES, _MOST_SCORES // (prefix.length + count))
            size = min(_MOST_QUERIES, fitting) if is_masked else count
            for start in range(0, count, size):
                stop = min(count, start + size)
                visible = self._cache.first_visible(pool, prefix.length + start)
                keys = self._cache.places(pool, prefix, visible, prefix.length + stop)
                yield _Block(range(first + start, first + stop), keys)


def _groups(blocks: Iterator[_Block], *, is_padded: bool) -> Iterator[list[_Block]]:
    """Yield the blocks of each call. Those that are padded together are of about one size."""

    def sizes(block: _Block) -> tuple[int, int]:
        return len(block.queries).bit_length() if is_padded else 0, len(block.keys).bit_length()

    for (query_bits, key_bits), alike in groupby(sorted(blocks, key=sizes), key=sizes):
        group, size = list(alike), max(1, min(_MOST_KEYS, _MOST_SCORES >> query_bits) >> key_bits)
        yield from (group[start : start + size] for start in range(0, len(group), size))


def _flash(kernel: Kernel, blocks: Sequence[_Block], device: torch.device) -> _Call:
    """The kernel aligns its causal mask to a sequence's last key, which is just what is needed."""
    on_device = functools.partial(torch.as_tensor, device=device)
    parts = list(zip(*blocks, strict=True))
    rows, places = (on_device(np.concatenate(part)) for part in parts)
    lengths = [[len(own) for own in part] for part in parts]
    offsets = [on_device([0, *accumulate(own)], dtype=torch.int32) for own in lengths]

    def call(queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        return kernel(
            queries.index_select(0, rows),
            keys.index_select(0, places),
            values.index_select(0, places),
            cu_seqlens_q=offsets[0],
            cu_seqlens_k=offsets[1],
            max_seqlen_q=max(lengths[0]),
            max_seqlen_k=max(lengths[1]),
            softmax_scale=options.scale,
            causal=True,
            window_size=(-1, -1) if options.window is None else (options.window - 1, 0),
            softcap=options.softcap or 0.0,
        )

    return call


def _masked(blocks: Sequence[_Block], device: torch.device) -> _Call:
    """Blocks are padded with their last query and their last key."""
    num_queries = max(len(block.queries) for block in blocks)
    num_keys = round_up(max(len(block.keys) for block in blocks), _ALIGNMENT)
    arrays = (
        np.stack([np.pad(b.queries, (0, num_queries - len(b.queries)), "edge") for b in blocks]),
        np.stack([np.pad(b.keys, (0, num_keys - len(b.keys)), "edge") for b in blocks]),
        np.array([[len(b.keys) - b.queries.stop] for b in blocks]),
        np.concatenate([i * num_queries + np.arange(len(b.queries)) for i, b in enumerate(blocks)]),
    )
    rows, places, row_to_key, real = (torch.as_tensor(array, device=device) for array in arrays)

    def call(queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        # [B, Hkv, Q, H / Hkv, D]: the query heads that share a key head are rows of one matmul.
        grouped = queries[rows].unflatten(2, (keys.shape[1], -1)).transpose(1, 2)
        own_key = (rows + row_to_key)[:, None, :, None, None]
        columns = torch.arange(num_keys, device=device)
        visible = (columns <= own_key) & (columns > own_key - (options.window or num_keys))
        mask = additive_mask(visible, keys.dtype).repeat(1, 1, 1, grouped.shape[3], 1).flatten(2, 3)
        keys, values = (stored[places].transpose(1, 2) for stored in (keys, values))
        output, lse = (
            part.unflatten(2, (num_queries, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1)[real]
            for part in attend_with_lse(grouped.flatten(2, 3), keys, values, mask, options)
        )
        return output if options.sinks is None else apply_sinks(output, lse, options.sinks[:, None])

    return call
