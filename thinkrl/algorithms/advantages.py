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


def group_stds(rewards: Tensor, group_ids: Tensor) -> Tensor:
    """Return `[B]`: the standard deviation of the rewards in each row's group, or 0 of just one."""
    result = torch.zeros_like(rewards)
    for group_id in group_ids.unique():
        scored = rewards[(group_ids == group_id) & rewards.isfinite()]
        result[group_ids == group_id] = scored.std() if len(scored) > 1 else 0
    return result


def whiten(values: Tensor, mask: Tensor, eps: float = 1e-8) -> Tensor:
    """Give the masked entries of `[B, T]` mean 0 and variance 1 (with n - 1); the rest are 0."""
    chosen = values[mask].double()
    if len(chosen) < 2 or chosen.max() == chosen.min():
        return torch.zeros_like(values)
    whitened = (values.double() - chosen.mean()) * (chosen.var() + eps).rsqrt()
    return torch.where(mask, whitened, 0).to(values.dtype)


def token_rewards(rewards: Tensor, mask: Tensor, penalties: Tensor) -> Tensor:
    """Return `[B, T]`: minus the `penalties`, plus each row's reward `[B]` on its last token."""
    is_last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return torch.where(is_last, rewards[:, None], 0) - torch.where(mask, penalties, 0)


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float | Tensor) -> Tensor:
    """Generalised advantage estimation (arXiv 1506.02438).

    A_t = delta_t + gamma lam A_(t+1), with delta_t = r_t + gamma V_(t+1) - V_t. Here t + 1 is the
    next trained token, so that a tool's output neither discounts a reward nor cuts it off.

    Args:
        rewards: r, `[B, T]`.
        values: V, `[B, T]`: the value of the state before each token. After the last it is 0.
        mask: `[B, T]`, the trained tokens.
        gamma: The discount.
        lam: A number, or `[B]`.

    Returns:
        `[B, T]`, 0 outside the mask.
    """
    advantages = torch.zeros_like(rewards)
    next_value = next_advantage = rewards.new_zeros(len(rewards))
    for t in reversed(mask.any(0).nonzero()[:, 0].tolist()):
        advantage = rewards[:, t] + gamma * (next_value + lam * next_advantage) - values[:, t]
        advantages[:, t] = torch.where(mask[:, t], advantage, 0)
        next_value = torch.where(mask[:, t], values[:, t], next_value)
        next_advantage = torch.where(mask[:, t], advantage, next_advantage)
    return advantages


def rewards_to_go(rewards: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """Return the discounted sum of each trained token's reward and all later ones, `[B, T]`."""
    return gae(rewards, torch.zeros_like(rewards), mask, gamma, 1.0)
