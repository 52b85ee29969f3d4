"""Giving a stock transformers model another attention function."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from thinkrl.models.kernels.head import at_least_float32


class AttentionOptions(NamedTuple):
    """How a layer turns its queries and keys into attention weights.

    Attributes:
        scale: What the dot products are multiplied by.
        window: A query sees only this many positions, its own included. None is no limit.
        softcap: The scaled scores `s` become `softcap * tanh(s / softcap)` (arXiv 2408.00118).
        sinks: `[H]`, a score for each head that joins the softmax but has no value
            (arXiv 2508.10925).
    """

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


class AttentionKind(NamedTuple):
    """What decides which kernels can compute a layer.

    `heads` holds the number and the size of the heads of its queries, keys and values.
    """

    heads: tuple[tuple[int, int], ...]
    window: int | None
    softcap: float | None
    has_sinks: bool

    @classmethod
    def of(
        cls, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> "AttentionKind":
        """Describe the layer that calls an `Attention` with these arguments."""
        heads = tuple((states.shape[1], states.shape[3]) for states in (query, key, value))
        return cls(heads, options.window, options.softcap, options.sinks is not None)


Attention = Callable[[Tensor, Tensor, Tensor, AttentionOptions], Tensor]
"""Takes queries `[1, H, N, D]`, keys and values `[1, Hkv, N, D]` and the layer's options, and
returns `[1, N, H, D]`. It is called once per attention layer, in order."""

AttentionFunction = Callable[..., Tensor]
"""Takes what transformers passes: the module, queries, keys, values, the mask and keywords."""

# transformers builds no mask for an implementation that has no mask function under its name.
_WITHOUT_MASKS = "thinkrl"
active_attention: ContextVar[AttentionFunction | None] = ContextVar("attention", default=None)
"""The function of the enclosing `use_attention` block."""


class UnsupportedLayerError(Exception):
    """The model does something that the fast path does not reproduce."""


def dispatch(module: nn.Module, *inputs: Any, **keywords: Any) -> tuple[Tensor, None]:
    """What is registered with transformers: it calls the enclosing `use_attention`'s function."""
    function = active_attention.get()
    if function is None:
        raise RuntimeError("The model was called from another thread while ThinkRL was using it.")
    return function(module, *inputs, **keywords), None


AttentionInterface.register(_WITHOUT_MASKS, dispatch)


@contextmanager
def use_attention(
    config: PreTrainedConfig, function: AttentionFunction | None, name: str = _WITHOUT_MASKS
) -> Iterator[None]:
    """Make the model with this config call `function` within the block; None changes nothing.

    `name` is one under which `dispatch` is registered, and also chooses the masks.
    """
    config = config.get_text_config()
    original, token = config._attn_implementation, active_attention.set(function)
    if function is not None:
        config._attn_implementation = name
    try:
        yield
    finally:
        config._attn_implementation = original
        active_attention.reset(token)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Return 0 where `visible` and minus infinity elsewhere, to be added to attention scores."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def attend_unfused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Attend with the scores in memory, which works for any sizes and with a soft cap.

    `mask` is added to the scores `[..., Q, K]`, and includes any window. Sinks are left to
    `apply_sinks`. It returns the output `[..., Q, Dv]` and the log-sum-exp `[..., Q, 1]`.
    """
    # Half precision is too coarse for scores. The fused kernels avoid it too.
    with torch.autocast(key.device.type, enabled=False):
        scores = (at_least_float32(query) * options.scale) @ at_least_float32(key).mT
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    scores = scores + mask
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1, keepdim=True)


def apply_sinks(output: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Shrink an output by the share of the softmax that the sinks take. The shapes broadcast."""
    return output * (lse - sinks).sigmoid().to(output.dtype)
