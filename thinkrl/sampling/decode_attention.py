"""Attention for one new token a row, over the pages of the KV cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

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
        self._masks: dict[tuple[int, int], tuple[list[Tensor], Tensor]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        layer = next(self._layers)
        self._cache.store(layer, self._places[layer.pool], key, value)
        table, stored = self._tables[layer.pool], self._cache.keys_and_values(layer)
        regions = [region for region in table.regions if len(region.readers)]
        # [R, Hkv, H / Hkv, D]: the query heads that share a key head are rows of one matmul.
        queries = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
        if (kind := (layer.pool, queries.shape[2])) not in self._masks:
            columns = torch.arange(table.reads.shape[1], device=query.device)
            padding = additive_mask(columns < table.num_reads[:, None], torch.float32)
            masks = [self._mask(r, options.window, queries.shape[2], key.dtype) for r in regions]
            self._masks[kind] = masks, padding[:, :, None, None]
        masks, padding = self._masks[kind]
        parts = [
            _attend_to_region(queries, stored, region, mask, options)
            for region, mask in zip(regions, masks, strict=True)
        ]
        # [R, W, H, D] and [R, W, H, 1].
        outputs, lse = (_rows(torch.cat(part), table.reads) for part in zip(*parts, strict=True))
        lse = lse + padding
        output = outputs.mul_(lse.softmax(1)).sum(1).to(value.dtype)
        if options.sinks is not None:
            output = apply_sinks(output, lse.logsumexp(1), options.sinks[:, None])
        return output[None]

    def _mask(
        self, region: Region, window: int | None, heads_per_key: int, dtype: torch.dtype
    ) -> Tensor:
        """Return `[P, 1, G * H / Hkv, page_size]`."""
        offsets = torch.arange(self._cache.page_size, device=region.starts.device)
        age = (self._positions[region.readers] - region.starts[:, None])[:, :, None] - offsets
        hidden = age < 0 if window is None else (age < 0) | (age >= window)
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, _MASKED)
        return (
            mask[:, None, :, None].expand(-1, -1, -1, heads_per_key, -1).flatten(2, 3).contiguous()
        )


def _rows(tensor: Tensor, index: Tensor) -> Tensor:
    """Return `tensor[index]`, by a kernel that is several times as fast on a CPU."""
    return tensor.index_select(0, index.flatten()).view(*index.shape, *tensor.shape[1:])


def _attend_to_region(
    queries: Tensor,
    stored: Sequence[Tensor],
    region: Region,
    mask: Tensor,
    options: AttentionOptions,
) -> list[Tensor]:
    """Return the output `[P * G, H, D]` and the log-sum-exp `[P * G, H, 1]` of each read."""
    (count, width), first = region.readers.shape, len(region.before)
    keys, values = (pages[first : first + count].transpose(1, 2) for pages in stored)
    grouped = _rows(queries, region.readers).transpose(1, 2).flatten(2, 3)
    return [
        part.unflatten(2, (width, -1)).transpose(1, 2).reshape(count * width, -1, part.shape[3])
        for part in attend_with_lse(grouped, keys, values, mask, options)
    ]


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
