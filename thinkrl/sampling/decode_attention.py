"""Attention for one new token a row: over its prompt's shared keys, and over its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from thinkrl.models.attention.interface import (
    AttentionOptions,
    additive_mask,
    apply_sinks,
    attend_unfused,
)
from thinkrl.utils.accelerator import accelerator_of

KeysAndValues = tuple[Tensor, Tensor]


@dataclass(eq=False)
class LayerCache:
    """One layer's keys and values.

    Attributes:
        prompts: Each `[P, Hkv, L, D]`, with padding at the end. Under a window, a prompt's last
            tokens.
        completions: Each `[slots, Hkv, C, D]`. Token n is at `n % C`, so that under a window the
            newest replaces one that is out of sight.
        window: The layer's sliding window.
    """

    prompts: KeysAndValues
    completions: KeysAndValues
    window: int | None


class PrefixGroupIndex(NamedTuple):
    """The rows of a pass, grouped by prompt.

    Attributes:
        grid: `[P, G]`, the rows of each prompt. It is padded with row 0, which is not read there.
        prompt_of_row: `[R]`, each row's first index in `grid`.
        rank_in_group: `[R]`, its second.
        lengths: `[P]`, of the prompts.
    """

    grid: Tensor
    prompt_of_row: Tensor
    rank_in_group: Tensor
    lengths: Tensor


class _Masks(NamedTuple):
    """What the layers with one window share in a pass.

    Attributes:
        places: `[R]`, where each row's newest token goes in its slot.
        own: `[R, 1, 1, places]`.
        shared: `[P, 1, 1 or G * H / Hkv, L]`.
        prompt_bias: `[R, 1, 1, 1]`, minus infinity for a row whose window has left its prompt.
    """

    places: Tensor
    own: Tensor
    shared: Tensor
    prompt_bias: Tensor | None


class DecodeAttention:
    """The `Attention` of one decoding pass. It stores the new keys, and never waits for the device.

    Args:
        layers: The cache of each attention layer, in order. Several may share one.
        newest: `[R]`, the index in its completion of each row's token.
        width: Above the largest of those.
        groups: The rows by prompt.
    """

    def __init__(
        self, layers: Sequence[LayerCache], newest: Tensor, width: int, groups: PrefixGroupIndex
    ) -> None:
        self._layers = iter(layers)
        self._newest, self._width, self._groups = newest, width, groups
        self._rows = torch.arange(len(newest), device=newest.device)
        self._masks: dict[tuple[int | None, int], _Masks] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        layer, (grid, prompt_of_row, rank_in_group, _) = next(self._layers), self._groups
        # [R, Hkv, H / Hkv, D]: the query heads that share a key head are rows of one matmul.
        queries = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
        if (kind := (layer.window, queries.shape[2])) not in self._masks:
            self._masks[kind] = self._make_masks(layer, queries.shape[2])
        masks = self._masks[kind]
        for states, new in zip(layer.completions, (key, value), strict=True):
            states[self._rows, :, masks.places] = new[0].transpose(0, 1)
        keys, values = (states[: len(queries), :, : self._width] for states in layer.completions)
        output, lse = _attend(queries, keys, values, masks.own, options)
        # [P, Hkv, G * H / Hkv, D]: so are all the completions of one prompt.
        grouped = queries[grid].transpose(1, 2).flatten(2, 3)
        shared_output, shared_lse = (
            part.unflatten(2, (grid.shape[1], -1))[prompt_of_row, :, rank_in_group]
            for part in _attend(grouped, *layer.prompts, masks.shared, options)
        )
        if masks.prompt_bias is not None:
            shared_lse = shared_lse + masks.prompt_bias
        # A softmax over both sets of keys is the two softmaxes, merged by log-sum-exp.
        output = output.lerp(shared_output, (shared_lse - lse).sigmoid().to(output.dtype))
        if options.sinks is not None:
            sinks = options.sinks.view(*queries.shape[1:3], 1)
            output = apply_sinks(output, lse.logaddexp(shared_lse), sinks)
        return output.flatten(1, 2)[None]

    def _make_masks(self, layer: LayerCache, heads_per_key: int) -> _Masks:
        own_keys, device = layer.completions[0], self._newest.device
        window, capacity, dtype = layer.window, own_keys.shape[2], own_keys.dtype
        newest, lengths = self._newest[:, None, None, None], self._groups.lengths
        age = (newest - torch.arange(min(self._width, capacity), device=device)) % capacity
        own = additive_mask(age <= newest.clamp(max=(window or capacity) - 1), dtype)
        # How far each stored key lies before the end of its prompt. Padding is below 0.
        stored = (lengths if window is None else lengths.clamp(max=window))[:, None, None, None]
        distance = stored - 1 - torch.arange(layer.prompts[0].shape[2], device=device)
        if window is None:
            return _Masks(self._newest, own, additive_mask(distance >= 0, dtype), None)
        reach = window - 1 - self._newest
        grouped = reach[self._groups.grid][..., None].expand(-1, -1, heads_per_key).flatten(1)
        # A softmax needs a key, so the last one stays in it, and the bias takes it out.
        visible = (distance >= 0) & (distance < grouped.clamp(min=1)[:, None, :, None])
        bias = additive_mask(reach[:, None, None, None] > 0, torch.float32)
        return _Masks(self._newest % capacity, own, additive_mask(visible, dtype), bias)


def _attend(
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
