"""Deciding where the fast path gives the same results as the model's own forward pass."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from thinkrl.models.attention.interface import UnsupportedLayerError

Outputs = Callable[[Sequence[Sequence[int]]], Tensor]
"""Takes sequences of equal length and returns the model's outputs for them, `[B, T, width]`."""


def exact_length(config: PreTrainedConfig) -> int | None:
    """Return the length beyond which the model's rotary frequencies change, if they do.

    They then depend on the longest row of a pass, which a probe is too short to notice.
    """
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    # A model with several kinds of layer may have a set for each.
    sets = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    limits = [
        parameters.get("original_max_position_embeddings", text.max_position_embeddings)
        for parameters in sets
        if parameters.get("rope_type") in ("dynamic", "longrope")
    ]
    return min(limits, default=None)


def check_paths_agree(
    config: PreTrainedConfig, packed: Outputs, plain: Outputs, precision: torch.dtype
) -> None:
    """Compare the two paths on a small tree.

    Args:
        config: The model's config.
        packed: Runs the fast path.
        plain: Runs the model's own forward pass.
        precision: That of their matmuls.

    Raises:
        UnsupportedLayerError: They differ by more than rounding.
    """
    length = min(12, exact_length(config) or 12)
    sequences = _probe_sequences(config.get_text_config().vocab_size, length)
    with torch.no_grad():
        actual, expected = packed(sequences), plain(sequences)
    if actual.shape != expected.shape:
        raise UnsupportedLayerError("its outputs are not those of its trunk and head")
    tolerance = 1e-4 if torch.finfo(precision).bits >= 32 else 5e-2
    if actual.device.type == "cuda" and torch.get_float32_matmul_precision() != "highest":
        tolerance = max(tolerance, 1e-2)
    gap = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not gap <= tolerance:
        raise UnsupportedLayerError(f"packed and padded outputs differ by {gap:.2%} on a probe")


def _probe_sequences(vocab_size: int, length: int) -> list[list[int]]:
    """Return sequences that branch late, early, below a branch and at the root."""
    generator = torch.Generator().manual_seed(0)
    # The last ids are often reserved for images or padding.
    rows = torch.randint(max(2, vocab_size // 2), (5, length), generator=generator, device="cpu")
    rows[1, : length // 2] = rows[0, : length // 2]
    rows[2, :1] = rows[0, :1]
    rows[3, : 3 * length // 4] = rows[1, : 3 * length // 4]
    sequences: list[list[int]] = rows.tolist()
    return sequences
