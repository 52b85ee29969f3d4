"""The estimators that need neither a critic nor a tree."""

import torch
from torch import Tensor

from thinkrl.algorithms.advantages import group_advantages, rewards_to_go, token_rewards
from thinkrl.algorithms.estimators.base import AdvantageEstimator, within_groups
from thinkrl.data.batch import Batch
from thinkrl.utils.errors import InputError


class GroupMean(AdvantageEstimator):
    """A reward less the mean of its group."""

    compares_groups = True

    @within_groups
    def estimate(self, batch: Batch, rewards: Tensor, penalties: Tensor) -> Tensor:
        # In float64 until they are scaled, so that they are rounded once.
        totals = (rewards - penalties.sum(1)).double()
        return group_advantages(totals, batch["group_ids"], scale="none")


class LeaveOneOut(AdvantageEstimator):
    """A reward less the mean of its group's other rewards."""

    compares_groups = True

    @within_groups
    def estimate(self, batch: Batch, rewards: Tensor, penalties: Tensor) -> Tensor:
        totals = (rewards - penalties.sum(1)).double()
        return group_advantages(totals, batch["group_ids"], baseline="leave_one_out", scale="none")


class MaxRL(AdvantageEstimator):
    """(r - mean) / mean over a group, which favours the hardest prompts (arXiv 2602.02710)."""

    compares_groups = is_scaled = True

    @within_groups
    def estimate(self, batch: Batch, rewards: Tensor, penalties: Tensor) -> Tensor:
        if (rewards[rewards.isfinite()] < 0).any():
            raise InputError(
                "algorithm.advantage=maxrl divides by a group's mean reward, so it needs rewards "
                "of 0 or more, such as 0 and 1. Shift yours, or use group_mean."
            )
        centred = group_advantages(rewards.double(), batch["group_ids"], scale="none")
        return torch.where(centred != 0, centred / (rewards - centred), 0)


class RewardToGo(AdvantageEstimator):
    """The discounted sum of a token's reward and all later ones."""

    reads = ("gamma",)

    @within_groups
    def estimate(self, batch: Batch, rewards: Tensor, penalties: Tensor) -> Tensor:
        mask = batch["loss_mask"]
        return rewards_to_go(token_rewards(rewards, mask, penalties), mask, self.config.gamma)


class RunningMean(AdvantageEstimator):
    """A reward less an exponential mean of past ones, so the baseline does not depend on it."""

    reads = ("baseline_decay",)

    @within_groups
    def estimate(self, batch: Batch, rewards: Tensor, penalties: Tensor) -> Tensor:
        total, weight = self.state or (0.0, 0.0)
        return rewards - penalties.sum(1) - (total / weight if weight else 0.0)

    def after_update(self, rewards: Tensor) -> None:
        if len(scored := rewards[rewards.isfinite()].double()):
            decay = self.config.baseline_decay ** (1 / self.config.updates_per_step)
            total, weight = self.state or (0.0, 0.0)
            self.state = [decay * total + float(scored.sum()), decay * weight + len(scored)]
