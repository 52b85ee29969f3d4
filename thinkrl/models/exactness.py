"""Deciding where the fast path gives the same results as the model's own forward pass."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from thinkrl.models.attention import UnsupportedAttentionError
from thinkrl.utils.errors import first_line

Outputs = Callable[[Sequence[Sequence[int]]], Tensor]
"""Takes sequences of equal length and returns the model's outputs for them, `[B, T, width]`."""

_PLAIN_LAYERS = {"full_attention", "sliding_attention", "attention"}


def exact_length(config: PreTrainedConfig) -> int | None:
    """Return the length up to which the model's attention is plain causal attention, if limited.

    A probe is too short to notice a sliding window, or rotary frequencies that change with the
    length, so these are read from the config.
    """
    text = config.get_text_config()
    limits = []
    layer_types = getattr(text, "layer_types", None)
    if layer_types is None or "sliding_attention" in layer_types:
        limits.append(getattr(text, "sliding_window", None))
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        limits.append(rope.get("original_max_position_embeddings", text.max_position_embeddings))
    return min((limit for limit in limits if limit), default=None)


def find_obstacle(config: PreTrainedConfig, packed: Outputs, plain: Outputs) -> str | None:
    """Return why the fast path would not be exact for a model, or None if it is.

    Args:
        config: The model's config.
        packed: Runs the fast path.
        plain: Runs the model's own forward pass.
    """
    text = config.get_text_config()
    if unusual := set(getattr(text, "layer_types", None) or ()) - _PLAIN_LAYERS:
        return f"it has {' and '.join(sorted(unusual))} layers"
    sequences = _probe_sequences(text.vocab_size, min(12, exact_length(config) or 12))
    with torch.no_grad():
        expected = plain(sequences)
        try:
            actual = packed(sequences)
        except UnsupportedAttentionError as error:
            return str(error)
        except Exception as error:
            # Whatever a model that we have never seen may raise, the plain path still works.
            return f"it does not run on packed sequences ({first_line(error)})"
    if actual.shape != expected.shape:
        return "its outputs are not those of its trunk and head"
    tolerance = 1e-4 if torch.finfo(actual.dtype).bits >= 32 else 5e-2
    if actual.device.type == "cuda" and torch.get_float32_matmul_precision() != "highest":
        tolerance = max(tolerance, 1e-2)
    gap = float((actual.float() - expected.float()).norm() / expected.float().norm())
    return None if gap <= tolerance else f"packed and padded outputs differ by {gap:.2%} on a probe"


def _probe_sequences(vocab_size: int, length: int) -> list[list[int]]:
    """Return sequences that branch late, early and at the root."""
    generator = torch.Generator().manual_seed(0)
    # The last ids are often reserved for images or padding.
    rows = torch.randint(max(2, vocab_size // 2), (4, length), generator=generator, device="cpu")
    rows[1, : length // 2] = rows[0, : length // 2]
    rows[2, :1] = rows[0, :1]
    sequences: list[list[int]] = rows.tolist()
    return sequences
