"""Deciding where the fast path gives the same results as the model's own forward pass."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from thinkrl.models.attention.interface import UnsupportedLayerError
from thinkrl.utils.accelerator import accelerator_of

# In half precision, rounding alone can change a token's whole output, on either path: by 130% for
# one token of SmolLM2-135M. A layer that mixes the rows changes every token after a branch.
_UNSTABLE_SHARE = 0.05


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


def check_paths_agree(actual: Tensor, expected: Tensor, precision: torch.dtype) -> None:
    """Raise an `UnsupportedLayerError` if the paths' outputs differ by more than rounding."""
    if actual.shape != expected.shape:
        raise UnsupportedLayerError("its outputs are not those of its trunk and head")
    is_half = torch.finfo(precision).bits < 32
    tolerance = 5e-2 if is_half else 1e-4
    if (card := accelerator_of(actual.device)) and card.uses_tf32:
        tolerance = max(tolerance, 1e-2)
    errors = (actual.float() - expected.float()).norm(dim=-1).flatten()
    if is_half:
        ranked, count = errors.sort(descending=True).values, int(len(errors) * _UNSTABLE_SHARE)
        # Multiplying keeps a NaN, which is never rounding.
        errors = torch.cat([ranked[:count] * 0, ranked[count:]])
    gap = float(errors.norm() / expected.float().norm())
    if not gap <= tolerance:
        raise UnsupportedLayerError(f"packed and padded outputs differ by {gap:.2%} on a probe")


def probe_rows(config: PreTrainedConfig) -> Tensor:
    """Return rows `[B, T]` that branch late, early, below a branch and at the root."""
    vocab_size, length = config.get_text_config().vocab_size, min(12, exact_length(config) or 12)
    generator = torch.Generator().manual_seed(0)
    # The last ids are often reserved for images or padding.
    rows = torch.randint(max(2, vocab_size // 2), (5, length), generator=generator, device="cpu")
    rows[1, : length // 2] = rows[0, : length // 2]
    rows[2, :1] = rows[0, :1]
    rows[3, : 3 * length // 4] = rows[1, : 3 * length // 4]
    return rows
