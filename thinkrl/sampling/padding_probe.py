"""Finding out whether a model's `generate` keeps the rows of a batch apart, and ignores padding."""

from typing import NamedTuple

import torch
from torch import Tensor

from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.sampling.plain import generate_with
from thinkrl.utils.accelerator import accelerator_of
from thinkrl.utils.logging import logger

_PROMPT, _FORCED_TOKEN = (3, 4), 5
# Gaps between logits, as a share of their spread. Rounding in half precision gives a few percent.
_EXACT, _FLOAT32_ROUNDING, _COARSE_ROUNDING = 1e-5, 1e-3, 0.25


class Batching(NamedTuple):
    """Whether rows may share a batch, and whether they may then differ in length."""

    can_batch: bool
    can_pad: bool


def probe_batching(policy: CausalPolicy) -> Batching:
    """Run a few tiny batches, and warn if the model needs smaller ones than usual.

    Left padding disturbs some recurrent models, and adapters with virtual tokens. Batches of one
    shape run the same kernels, so any gap between them is a leak, in any precision.
    """
    card = accelerator_of(policy.device)
    is_coarse = torch.finfo(policy.precision).bits < 32 or bool(card and card.uses_tf32)
    rounding = _COARSE_ROUNDING if is_coarse else _FLOAT32_ROUNDING
    # The other tokens decide how many rows an expert multiplies at once.
    has_experts = getattr(policy.model.config.get_text_config(), "num_experts_per_tok", None)
    leak = rounding if has_experts else _EXACT
    unpadded, padded = _logits(policy, (5, 6), 0), _logits(policy, (5, 6, 7, 8, 9, 3, 4), 0)
    can_batch = _agree(unpadded, _logits(policy, (8, 7), 0), leak)
    can_pad = (
        can_batch
        and _agree(padded, _logits(policy, (9, 8, 7, 6, 5, 4, 3), 6), leak)
        # Padding may also shift the positions, which only another shape can show.
        and _agree(padded, unpadded, rounding)
        and not (is_coarse and policy.num_virtual_tokens)
    )
    if not can_pad:
        cause, effect = (
            ("padding changes its output", "only prompts of equal length share a batch")
            if can_batch
            else ("the rows of a batch affect each other", "it takes one completion at a time")
        )
        name = type(policy.transformer).__name__
        logger.warning(f"Sampling from {name} is slower: {cause}, so {effect}.")
    return Batching(can_batch, can_pad)


def _logits(policy: CausalPolicy, neighbour: tuple[int, ...], padding: int) -> Tensor:
    """Return the prompt's centred logits `[2, vocabulary]`, before and after a forced token."""
    seen = []

    def choose(logits: Tensor) -> list[int]:
        seen.append(logits[1].float())
        return [_FORCED_TOKEN] * 2

    generate_with(policy, [neighbour, _PROMPT], choose, padding, max_new_tokens=2)
    logits = torch.stack(seen).nan_to_num(0, 0, 0)
    return logits - logits.mean(1, keepdim=True)


def _agree(first: Tensor, second: Tensor, tolerance: float) -> bool:
    return bool((first - second).norm() <= tolerance * first.norm())
