"""The layers through which a model's tokens see each other, and giving them another layout."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig

from thinkrl.models.attention.interface import (
    Attention,
    AttentionKind,
    AttentionOptions,
    UnsupportedLayerError,
    use_attention,
)
from thinkrl.models.attention.recurrent import Recurrence, RecurrentLayer
from thinkrl.models.patching import forwards_replaced


class TokenMixing(NamedTuple):
    """How the tokens of one pass see each other: as a prefix tree, or as rows being decoded."""

    attention: Attention
    recurrence: Recurrence


@dataclass(frozen=True)
class MixingLayers:
    """A model's token mixers. All else in it treats each token alone.

    Attributes:
        windows: The sliding window of each attention module, or None where it has none.
        attention_kinds: The distinct kinds of attention.
        recurrent: The recurrent and convolutional layers.
    """

    windows: Mapping[nn.Module, int | None] = field(default_factory=dict)
    attention_kinds: Sequence[AttentionKind] = ()
    recurrent: Sequence[RecurrentLayer] = ()

    @contextmanager
    def using(self, config: PreTrainedConfig, mixing: TokenMixing) -> Iterator[None]:
        """Make the model with this config mix its tokens in that way within the block."""
        forwards = {r.module: partial(_recur, mixing.recurrence, r) for r in self.recurrent}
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
