"""Attention for one new token a row, over the pages of the KV cache."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from thinkrl.models.attention.interface import (
    AttentionOptions,
    additive_mask,
    apply_sinks,
    attend_unfused,
)
from thinkrl.sampling.cache import PagedCache
from thinkrl.sampling.page_table import PageTable, Region
from thinkrl.utils.accelerator import accelerator_of

# Finite, even in float16, as a page may have no key in sight and a softmax over none is NaN.
_MASKED = -3e4


class _Plan(NamedTuple):
    """What the layers of one pool share in a pass.

    Attributes:
        regions: Those with pages, each with its mask `[P, 1, G * H / Hkv, tokens]`.
        reads: `[R, H, W]`, where each head's results for its row's pages are, in all the regions'.
        padding: `[R, 1, W]`, minus infinity beyond a row's pages.
    """

    regions: list[tuple[Region, Tensor]]
    reads: Tensor
    padding: Tensor


class DecodeAttention:
    """The `Attention` of one decoding pass. It stores the new keys, and never waits for the device.

    Each page is read once and in place, by the queries of all the rows that hold it. A softmax over
    a row's pages is then the pages' softmaxes, merged by log-sum-exp.

    Args:
        cache: The keys and values.
        positions: `[R]`, of each row's token.
        places: For each pool, `[R]`, where that token goes.
        tables: For each pool, who reads what.
    """

    def __init__(
        self,
        cache: PagedCache,
        positions: Tensor,
        places: Sequence[Tensor],
        tables: Sequence[PageTable],
    ) -> None:
        self._cache, self._layers = cache, iter(cache.layout.layers)
        self._positions, self._places, self._tables = positions, places, tables
        self._plans: dict[tuple[int, int, int], _Plan] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        layer, (_, num_heads, num_rows, _) = next(self._layers), query.shape
        self._cache.store(layer, self._places[layer.pool], key, value)
        if (kind := (layer.pool, num_heads, key.shape[1])) not in self._plans:
            self._plans[kind] = self._plan(*kind, key.dtype)
        plan, stored = self._plans[kind], self._cache.keys_and_values(layer)
        # [R, H / Hkv, Hkv, D]: the query heads that share a key head are rows of one matmul. The
        # kernels keep this order of dimensions in memory, so their outputs need no copy.
        queries = query[0].unflatten(0, (key.shape[1], -1)).permute(2, 1, 0, 3).contiguous()
        outputs, sums = [], []
        for region, mask in plan.regions:
            keys, values = map(region.blocks, stored)
            grouped = queries.index_select(0, region.readers.flatten())
            grouped = grouped.view(len(keys), -1, *queries.shape[2:]).transpose(1, 2)
            output, lse = attend_with_lse(grouped, keys, values, mask, options)
            outputs.append(output.transpose(1, 2).flatten(0, 2))
            sums.append(lse.transpose(1, 2).flatten())
        lse = torch.cat(sums)[plan.reads] + plan.padding
        # A weighted sum of gathered rows in one kernel, which holds no copy of them.
        output = embedding_bag(
            plan.reads.flatten(0, 1),
            torch.cat(outputs),
            mode="sum",
            per_sample_weights=lse.softmax(2).flatten(0, 1).to(outputs[0].dtype),
        ).view(1, num_rows, num_heads, -1)
        if options.sinks is None:
            return output
        return apply_sinks(output, lse.logsumexp(2, keepdim=True), options.sinks[:, None])

    def _plan(self, pool: int, num_heads: int, num_key_heads: int, dtype: torch.dtype) -> _Plan:
        table, window = self._tables[pool], self._cache.layout.windows[pool]
        count = partial(torch.arange, device=self._positions.device)
        regions = []
        for region in table.regions:
            if len(region.readers):
                newest = self._positions[region.readers] - region.starts[:, None]
                age = newest[:, None, :, None, None] - count(
                    region.extent.shape[1] * self._cache.page_size
                )
                hidden = age < 0 if window is None else (age < 0) | (age >= window)
                mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, _MASKED)
                mask = mask.repeat(1, 1, 1, num_heads // num_key_heads, 1).flatten(2, 3)
                regions.append((region, mask))
        heads = count(num_heads).view(-1, num_key_heads).T.flatten()
        is_read = count(table.reads.shape[1]) < table.num_reads[:, None, None]
        reads = table.reads[:, None] * num_heads + heads[:, None]
        return _Plan(regions, reads, additive_mask(is_read, torch.float32))


def attend_with_lse(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Return attention's output, and the log-sum-exp of its scores."""
    if options.softcap:
        return attend_unfused(queries, keys, values, mask, options)
    # The kernels behind scaled_dot_product_attention, which itself returns no log-sum-exp.
    sizes_suit = keys.shape[3] % 8 == 0 and values.shape[3] % 8 == 0
    if accelerator_of(keys.device) and sizes_suit and keys.dtype != torch.float64:
        bias = mask.expand(*queries.shape[:3], -1)
        output, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            queries, keys, values, bias, compute_log_sumexp=True, scale=options.scale
        )
        return output, lse[:, :, : queries.shape[2], None]
    if keys.is_cpu and keys.dtype == torch.float32 and keys.shape == values.shape:
        output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            queries, keys, values, attn_mask=mask, scale=options.scale
        )
        return output, lse[..., None]
    return attend_unfused(queries, keys, values, mask, options)
