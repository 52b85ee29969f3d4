"""Giving a stock transformers model another attention, and attention over a prefix tree."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, PreTrainedConfig

from thinkrl.models.packing import PrefixTree

Attention = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""Takes queries `[1, H, N, D]`, keys and values `[1, Hkv, N, D]` and the scale of the scores, and
returns `[1, N, H, D]`. It is called once per layer, in order."""

HeadShapes = tuple[tuple[int, int], ...]
"""The number and the size of the heads of a layer's queries, keys and values."""

_NAME = "thinkrl"
_UNSUPPORTED = {"softcap": "soft-capping", "s_aux": "sinks", "position_bias": "a position bias"}
_active: ContextVar[Attention | None] = ContextVar("attention", default=None)


class UnsupportedAttentionError(Exception):
    """The model asks its attention for something that ours does not reproduce."""


def _dispatch(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for option, description in _UNSUPPORTED.items():
        if options.get(option) is not None:
            raise UnsupportedAttentionError(f"its attention uses {description}")
    if attention_mask is not None:
        raise UnsupportedAttentionError("it builds an attention mask of its own")
    attention = _active.get()
    if attention is None:
        raise RuntimeError("The model was called from another thread while ThinkRL was using it.")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # Under autocast, rotary embeddings leave queries and keys in float32, but not values.
    return attention(query.to(value.dtype), key.to(value.dtype), value, scale), None


AttentionInterface.register(_NAME, _dispatch)


def active_attention() -> Attention | None:
    """Return the attention of the enclosing `use_attention` block."""
    return _active.get()


@contextmanager
def use_attention(config: PreTrainedConfig, attention: Attention | None) -> Iterator[None]:
    """Make the model with this config use `attention` within the block; None changes nothing."""
    config = config.get_text_config()
    original, token = config._attn_implementation, _active.set(attention)
    if attention is not None:
        config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = original
        _active.reset(token)


class TreeAttention:
    """Each node of a prefix tree attends to itself and its ancestors.

    A dense mask would be quadratic in the pack. So queries go in blocks: in depth-first order, a
    block can only see itself and the ancestors of its first node. A block with many keys stores
    nothing for the backward pass and is computed again, which keeps memory linear in the pack.

    Args:
        tree: The packed sequences.
        block_size: Queries per block. By default it suits the device.
    """

    _MAX_STORED_KEYS_IN_BLOCKS = 12

    def __init__(self, tree: PrefixTree, block_size: int | None = None) -> None:
        self._ends = tree.subtree_ends
        self._on_cpu = self._ends.device.type == "cpu"
        self._block_size = block_size or (192 if self._on_cpu else 1024)
        nodes = torch.arange(len(self._ends), device=self._ends.device)
        self._queries = nodes.split(self._block_size)
        self._keys = [
            torch.cat([nodes[(nodes < block[0]) & (block[0] < self._ends)], block])
            for block in self._queries
        ]
        self._masks: dict[int, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """See `Attention`."""
        outputs = []
        for block, queries in enumerate(query.split(self._block_size, dim=2)):
            attend = partial(self._attend, block, queries, key, value, scale)
            if torch.is_grad_enabled() and self._is_large(block):
                outputs.append(checkpoint(attend, use_reentrant=False))
            else:
                outputs.append(attend())
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)

    def _is_large(self, block: int) -> bool:
        return len(self._keys[block]) > self._MAX_STORED_KEYS_IN_BLOCKS * self._block_size

    def _attend(
        self, block: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        key, value = (states.index_select(2, self._keys[block]) for states in (key, value))
        if not self._on_cpu:
            # CUDA's fused kernels take a mask or grouped heads, but not both.
            repeats = query.shape[1] // key.shape[1]
            key, value = (states.repeat_interleave(repeats, dim=1) for states in (key, value))
        mask = self._mask(block, query.dtype)
        return nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask=mask, scale=scale, enable_gqa=self._on_cpu
        )

    def _mask(self, block: int, dtype: torch.dtype) -> Tensor:
        if block in self._masks:
            return self._masks[block]
        queries, keys = self._queries[block][:, None], self._keys[block]
        # Additive, as torch would otherwise convert a boolean mask, and store it, in every layer.
        mask = additive_mask((keys <= queries) & (queries < self._ends[keys]), dtype)
        if not self._is_large(block):
            self._masks[block] = mask
        return mask


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Return 0 where `visible` and minus infinity elsewhere, to be added to attention scores."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
