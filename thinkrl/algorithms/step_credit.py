"""Advantages from the rewards of reasoning steps."""

from typing import Literal

import torch
from torch import Tensor

from thinkrl.algorithms.advantages import gae, rewards_to_go, whiten
from thinkrl.data.blocks import rows_by_value

StepCredit = Literal["token", "step"]


def process_advantages(
    step_rewards: Tensor, step_ends: Tensor, group_ids: Tensor, mask: Tensor, credit: StepCredit
) -> Tensor:
    """Whiten the step rewards of each group, and hand them to the tokens.

    Args:
        step_rewards: `[B, T]`, read where `step_ends` is true.
        step_ends: `[B, T]`, true on the last token of each step.
        group_ids: `[B]`.
        mask: `[B, T]`, the trained tokens.
        credit: A `token` gets those from its own step onward, as in DeepSeekMath (arXiv 2402.03300,
            section 4.1.3). A `step` gets only its own.
    """
    whitened = torch.zeros_like(step_rewards)
    for rows in rows_by_value(group_ids):
        whitened[rows] = whiten(step_rewards[rows], step_ends[rows] & mask[rows])
    if credit == "token":
        return rewards_to_go(whitened, mask, 1.0)
    steps = _step_of_token(step_ends)
    return torch.where(mask, _sum_by_step(whitened, steps).gather(1, steps), 0)


def step_gae(
    rewards: Tensor,
    values: Tensor,
    step_ends: Tensor,
    mask: Tensor,
    gamma: float,
    lam: float | Tensor,
) -> tuple[Tensor, Tensor]:
    """GAE in which a step is one action, whose state is the one before its first token.

    The arguments are those of `gae`, and `step_ends` `[B, T]`.

    Returns:
        Each token's step's advantage, and its return, both `[B, T]`.
    """
    steps, counts = _step_of_token(step_ends), mask.cumsum(1)
    sizes = _sum_by_step(mask.long(), steps)
    is_first = mask & (counts - 1 == (sizes.cumsum(1) - sizes).gather(1, steps))
    step_values = _sum_by_step(torch.where(is_first, values, 0), steps)
    step_rewards = _sum_by_step(torch.where(mask, rewards, 0), steps)
    advantages = gae(step_rewards, step_values, sizes > 0, gamma, lam)
    return advantages.gather(1, steps) * mask, (advantages + step_values).gather(1, steps) * mask


def _step_of_token(step_ends: Tensor) -> Tensor:
    return step_ends.cumsum(1) - step_ends.long()


def _sum_by_step(values: Tensor, steps: Tensor) -> Tensor:
    return torch.zeros_like(values).scatter_add(1, steps, values)
