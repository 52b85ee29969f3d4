"""Per-token policy objectives. All tensors are `[B, T]`, and every loss is minimised."""

from typing import Literal

import torch
from torch import Tensor

Correction = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]

# Far outside any clip range, and small enough that no product with it overflows.
_MAX_LOG_RATIO = 20.0


def log_ratio(logprobs: Tensor, other_logprobs: Tensor, mask: Tensor) -> Tensor:
    """Return the difference under the mask and 0 elsewhere, so that padding cannot overflow."""
    return torch.where(mask, logprobs - other_logprobs, 0)


def to_ratio(log_ratios: Tensor) -> Tensor:
    """Exponentiate, without overflow."""
    return log_ratios.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def clipped_objective(
    ratio: Tensor, advantages: Tensor, low: float, high: float, dual_clip: float | None = None
) -> tuple[Tensor, Tensor]:
    """PPO's surrogate (arXiv 1707.06347): -min(r A, clip(r, 1 - low, 1 + high) A).

    Args:
        ratio: r, the probability now over that at sampling time.
        advantages: A.
        low: How far r may fall below 1.
        high: How far r may rise above 1.
        dual_clip: Where A < 0, also cap r at this (arXiv 1912.09729).

    Returns:
        The loss, and where clipping removed the gradient.
    """
    bounded = torch.where(
        advantages > 0, ratio.clamp(max=1 + high), ratio.clamp(min=1 - low, max=dual_clip)
    )
    return -bounded * advantages, (bounded != ratio) & (advantages != 0)


def clipped_weight_objective(
    logprobs: Tensor, ratio: Tensor, advantages: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """CISPO's objective (arXiv 2506.13585): -sg(clip(r, 1 - low, 1 + high)) A logprob.

    Returns:
        The loss, and where the weight was clipped. No token loses its gradient.
    """
    weight = ratio.detach().clamp(1 - low, 1 + high)
    return -weight * advantages * logprobs, (weight != ratio) & (advantages != 0)


def soft_gate_objective(
    ratio: Tensor, advantages: Tensor, positive: float, negative: float
) -> Tensor:
    """SAPO's objective (arXiv 2511.20347): -(4 / tau) sigmoid(tau (r - 1)) A.

    tau is `positive` where A is, and `negative` elsewhere. At r = 1, the gradient is that of -r A.
    """
    tau = torch.full_like(ratio, negative).masked_fill(advantages > 0, positive)
    return -4 / tau * (tau * (ratio - 1)).sigmoid() * advantages


def sequence_ratio(log_ratios: Tensor, mask: Tensor) -> Tensor:
    """GSPO's ratio (arXiv 2507.18071): on every token, the geometric mean of its row's ratios.

    Each token keeps its own gradient, so that tokens may have advantages of their own.
    """
    mean = log_ratios.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
    return to_ratio(mean.detach() + log_ratios - log_ratios.detach())


def mismatch_weights(log_ratios: Tensor, correction: Correction, low: float, high: float) -> Tensor:
    """Importance weights for tokens that were sampled by another engine or by older weights.

    Args:
        log_ratios: The trainer's old log-probs minus the sampler's, 0 where masked.
        correction: Whether a weight is a token's ratio or its row's product of them, and whether
            one outside `[low, high]` is moved to the bound or set to 0.
        low: The lower bound.
        high: The upper bound.
    """
    if correction.startswith("sequence"):
        log_ratios = log_ratios.sum(1, keepdim=True).expand_as(log_ratios)
    weights = to_ratio(log_ratios.detach())
    bounded = weights.clamp(low, high)
    return bounded if correction.endswith("truncate") else weights * (bounded == weights)


def value_objective(
    values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None
) -> Tensor:
    """Half the squared error. With `clip`, moving further from the old value is no gain."""
    error = (values - returns).square()
    if clip is not None:
        clipped = old_values + (values - old_values).clamp(-clip, clip)
        error = torch.maximum(error, (clipped - returns).square())
    return error / 2
