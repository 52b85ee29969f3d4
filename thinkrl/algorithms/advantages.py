"""From rewards to advantages."""

from typing import Literal

import torch
from torch import Tensor


def group_advantages(
    rewards: Tensor,
    group_ids: Tensor,
    *,
    baseline: Literal["group_mean", "leave_one_out"] = "group_mean",
    scale: Literal["group_std", "batch_std", "none"] = "group_std",
    eps: float = 1e-6,
) -> Tensor:
    """Compare each reward with the others for the same prompt: (R - baseline) / (std + eps).

    A row without a reward gets 0 and stays out of the statistics. A flat group gets exactly 0,
    where dividing its rounding residue by its spread could give anything.

    Args:
        rewards: `[B]`, NaN where there is none.
        group_ids: `[B]`.
        baseline: The group's mean (GRPO, arXiv 2402.03300), or that of its other rows (RLOO,
            arXiv 2402.14740).
        scale: Whose standard deviation to divide by. It has n - 1 in its denominator.
        eps: Added to the standard deviation.

    Returns:
        `[B]`.
    """
    scored = rewards.isfinite()
    values = rewards.double()
    advantages = torch.zeros_like(values)
    for group_id in group_ids[scored].unique():
        members = scored & (group_ids == group_id)
        group = values[members]
        if group.max() == group.min():
            continue
        centred = group - group.mean()
        if baseline == "leave_one_out":
            centred = centred * len(group) / (len(group) - 1)
        if scale != "none":
            centred = centred / ((group if scale == "group_std" else values[scored]).std() + eps)
        advantages[members] = centred
    return advantages.to(torch.promote_types(rewards.dtype, torch.float32))
