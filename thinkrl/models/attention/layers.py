"""The layers through which a model's tokens see each other, and giving them another layout."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from thinkrl.models.attention.cpu_flash import CpuFlashAttention, suits_cpu_flash
from thinkrl.models.attention.flash import FlashTreeAttention, find_kernel
from thinkrl.models.attention.interface import (
    Attention,
    AttentionKind,
    AttentionOptions,
    UnsupportedLayerError,
    use_attention,
)
from thinkrl.models.attention.masked import MaskedAttention
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.attention.recurrent import Recurrence, RecurrentLayer
from thinkrl.models.attention.spans import SpanAttention
from thinkrl.models.patching import Forwards, forwards_replaced


class TokenMixing(NamedTuple):
    """How the tokens of one pass see each other: as a prefix tree, or as rows being decoded."""

    attention: Attention
    recurrence: Recurrence


@dataclass(frozen=True)
class MixingLayers:
    """A model's token mixers. All else in it treats each token alone.

    `windows` has each attention module's sliding window. Convolutions count as `recurrent`.
    """

    windows: Mapping[nn.Module, int | None] = field(default_factory=dict)
    attention_kinds: Sequence[AttentionKind] = ()
    recurrent: Sequence[RecurrentLayer] = ()

    @contextmanager
    def using(self, config: PreTrainedConfig, mixing: TokenMixing) -> Iterator[None]:
        """Make the model with this config mix its tokens in that way within the block."""
        recur = partial(_recur, mixing.recurrence)
        forwards: Forwards = {layer.module: partial(recur, layer) for layer in self.recurrent}
        attend = partial(self._attend, mixing.attention)
        with use_attention(config, attend), forwards_replaced(forwards):
            yield

    def _attend(
        self,
        attention: Attention,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        **keywords: Any,
    ) -> Tensor:
        if attention_mask is not None:
            raise UnsupportedLayerError("it builds an attention mask of its own")
        options = attention_options(query, self.windows[module], keywords)
        # Under autocast, rotary embeddings leave queries and keys in float32, but not values.
        return attention(query.to(value.dtype), key.to(value.dtype), value, options)


def attention_options(
    query: Tensor, window: int | None, keywords: Mapping[str, Any]
) -> AttentionOptions:
    """Read the keywords that a layer passes to transformers' attention function."""
    scale = keywords.get("scaling") or query.shape[-1] ** -0.5
    return AttentionOptions(scale, window, keywords.get("softcap"), keywords.get("s_aux"))


def _recur(recurrence: Recurrence, layer: RecurrentLayer, /, *args: Any, **kwargs: Any) -> Tensor:
    return recurrence(layer, args[0] if args else kwargs[layer.input_name])


class TreeAttention:
    """Each node attends to itself and its ancestors: on a fused kernel if one suits the layer."""

    def __init__(self, tree: PrefixTree, dtype: torch.dtype) -> None:
        self._tree, self._for_kind = tree, cache(partial(_choose_attention, tree, dtype))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        kind = AttentionKind.of(query, key, value, options)
        if suits_cpu_flash(kind, query):
            return CpuFlashAttention(self._tree)(query, key, value, options)
        return self._for_kind(kind)(query, key, value, options)


def _choose_attention(tree: PrefixTree, dtype: torch.dtype, kind: AttentionKind) -> Attention:
    device = tree.positions.device
    window = kind.window if kind.window and kind.window < tree.nodes.shape[1] else None
    if kernel := find_kernel(device, dtype, kind):
        return FlashTreeAttention(tree, kernel, dtype, window=window)
    # The CPU's kernel has no soft cap, and wants keys and values of one size.
    suits_spans = device.type == "cpu" and kind.heads[1] == kind.heads[2] and not kind.softcap
    if window is None and suits_spans:
        return SpanAttention(tree)
    return MaskedAttention(tree, window=window)
