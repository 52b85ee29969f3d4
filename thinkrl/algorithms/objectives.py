"""Per-token policy objectives. All tensors are `[B, T]`, and every loss is minimised."""

import torch
from torch import Tensor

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
