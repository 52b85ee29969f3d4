"""Attention for one new token a row by a C kernel, which follows each row's list of pages."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from thinkrl.models.attention.interface import AttentionOptions
from thinkrl.models.kernels import native
from thinkrl.sampling.cache import PagedCache, Prefix, round_up

_PAGES_AT_A_TIME = 64


def suits_cpu_attention(cache: PagedCache) -> bool:
    """Whether the kernel can read this cache."""
    return native.takes(*(tensor for pool in cache.kv_pools for tensor in pool.tensors))


def block_table(rows: Sequence[Prefix], pool: int) -> Tensor:
    """Return `[R, W]`, where each row's pages are. Those that a window has left are never read."""
    # Rounded up, so that one recording of a pass serves rows as they grow.
    width = round_up(1 + max(max(row.pages[pool]) for row in rows), _PAGES_AT_A_TIME)
    table = np.zeros((len(rows), width), np.int64)
    for own, row in zip(table, rows, strict=True):
        own[[*row.pages[pool]]] = [page.index for page in row.pages[pool].values()]
    return torch.from_numpy(table)


class CpuDecodeAttention:
    """What `DecodeAttention` does, given the positions `[R]` and each pool's `block_table`."""

    def __init__(self, cache: PagedCache, positions: Tensor, tables: Sequence[Tensor]) -> None:
        self._cache, self._layers = cache, iter(cache.layout.layers)
        self._positions, self._tables = positions, tables

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        layer, (_, num_heads, num_rows, size) = next(self._layers), query.shape
        (keys, values), table = self._cache.keys_and_values(layer), self._tables[layer.pool]
        _, page_size, num_key_heads, value_size = values.shape
        output = native.empty(1, num_rows, num_heads, value_size)
        native.call(
            "paged_attention",
            *(states.transpose(1, 2) for states in (query, key, value)),
            *(keys, values, table, self._positions),
            None if options.sinks is None else options.sinks.float(),
            output,
            *(num_rows, num_heads, num_key_heads, size, value_size, table.shape[1], page_size),
            *(options.window or 0, options.scale, options.softcap or 0),
        )
        return output
