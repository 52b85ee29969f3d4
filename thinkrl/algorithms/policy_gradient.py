"""The policy gradient that the online algorithms share."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Literal, Self, TypeVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from thinkrl.algorithms.advantages import group_advantages
from thinkrl.algorithms.aggregation import Aggregation, loss_weights, weighted_sum
from thinkrl.algorithms.base import Algorithm, AlgorithmConfig
from thinkrl.algorithms.kl import KLEstimator, kl_estimate
from thinkrl.algorithms.objectives import clipped_objective, log_ratio, to_ratio
from thinkrl.data.batch import Batch
from thinkrl.utils.seeding import derive_seed


class PolicyGradientConfig(AlgorithmConfig):
    """The parts of a policy gradient. An algorithm is a choice of defaults for them."""

    advantage_scale: Literal["group_std", "batch_std", "none"] = "group_std"
    """Whose standard deviation a group's advantages are divided by."""
    advantage_eps: PositiveFloat = 1e-6
    """Added to that standard deviation."""
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """How far the ratio may fall below 1."""
    clip_high: NonNegativeFloat = 0.2
    """How far the ratio may rise above 1."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Where the advantage is negative, also cap the ratio at this."""
    aggregation: Aggregation = "token_mean"
    """How per-token losses are averaged."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the reference. At 0, no reference is kept."""
    kl_estimator: KLEstimator = "k3"
    """How that divergence is estimated."""
    mask_truncated: bool = False
    """Leave answers that were cut off out of the loss. They still shape the baseline."""
    epochs: PositiveInt = 1
    """Passes over each batch of rollouts."""
    minibatches: PositiveInt = 1
    """Updates in each pass."""

    @model_validator(mode="after")
    def _reject_idle_keys(self) -> Self:
        if self.advantage_scale == "none":
            self.reject_unused("when advantage_scale is none", "advantage_eps")
        return self

    @property
    def needs_reference(self) -> bool:
        """See `AlgorithmConfig`."""
        return self.kl_coef > 0

    @property
    def min_group_size(self) -> int:
        """See `AlgorithmConfig`."""
        return 2


ConfigT = TypeVar("ConfigT", bound=PolicyGradientConfig)


class PolicyGradient(Algorithm[ConfigT]):
    """Raises the log-probs of tokens in proportion to their advantages."""

    config_class = PolicyGradientConfig

    def annotate(self, batch: Batch) -> Batch:
        """Add the reference and old log-probs that the settings need, and `advantages`."""
        config = self.config
        batch.require("rewards", "group_ids")
        trained = batch["rewards"].isfinite()
        if config.mask_truncated:
            batch.require("truncated")
            trained &= ~batch["truncated"].bool()
        batch = batch.with_columns(loss_mask=batch["loss_mask"] & trained[:, None])
        if config.needs_reference:
            batch = batch.with_columns(ref_logprobs=self.reference_logprobs(batch))
        if config.epochs * config.minibatches > 1 and "old_logprobs" not in batch:
            batch = batch.with_columns(old_logprobs=self.logprobs(batch))
        advantages = group_advantages(
            batch["rewards"],
            batch["group_ids"],
            scale=config.advantage_scale,
            eps=config.advantage_eps,
        )
        return batch.with_columns(advantages=advantages[:, None] * batch["loss_mask"])

    def minibatches(self, batch: Batch) -> Iterator[Batch]:
        """Shuffle the groups for each epoch. Their rows stay neighbours, to share their prompt."""
        group_ids = batch["group_ids"].cpu().numpy()
        groups = [np.flatnonzero(group_ids == group_id) for group_id in np.unique(group_ids)]
        rng = np.random.default_rng(derive_seed(self.seed, "minibatches", self.num_updates))
        for _ in range(self.config.epochs):
            rows = list(itertools.chain(*(groups[i] for i in rng.permutation(len(groups)))))
            for part in np.array_split(rows, max(1, min(self.config.minibatches, len(rows)))):
                yield batch.select(part.tolist())

    def weigh(self, batch: Batch) -> Batch:
        """Fix the weights over all rows, then leave out those that have no gradient."""
        total, length = self.engine.total, torch.ones(batch.num_rows)
        if self.config.aggregation == "constant":
            batch.require("max_new_tokens")
            length = batch["max_new_tokens"]
        weights = loss_weights(
            batch["loss_mask"],
            self.config.aggregation,
            constant_length=length[:, None],
            total=total,
        )
        needed = batch["loss_mask"] if self.config.kl_coef else batch["advantages"] != 0
        batch = batch.with_columns(loss_weights=weights).select(needed.any(1).nonzero()[:, 0])
        return batch.with_columns(
            metric_weights=loss_weights(batch["loss_mask"], "token_mean", total=total)
        )

    def loss(self, part: Batch) -> dict[str, Tensor]:
        """Return the clipped objective plus the KL term."""
        config, mask = self.config, part["loss_mask"]
        logprobs = self.policy.score(part).logprobs
        # On-policy, the old log-probs are these very ones, and need no pass of their own.
        old_logprobs = part.get("old_logprobs", logprobs).detach()
        ratio = to_ratio(log_ratio(logprobs, old_logprobs, mask))
        per_token, clipped = clipped_objective(
            ratio, part["advantages"], config.clip_low, config.clip_high, config.dual_clip
        )
        loss = weighted_sum(per_token, part["loss_weights"])
        terms = {
            "policy_loss": loss,
            "clip_fraction": weighted_sum(clipped, part["metric_weights"]),
        }
        if config.kl_coef:
            drift = log_ratio(logprobs, part["ref_logprobs"], mask)
            kl = kl_estimate(drift, config.kl_estimator, ratio)
            loss = loss + config.kl_coef * weighted_sum(kl, part["loss_weights"])
            terms["kl"] = weighted_sum(kl, part["metric_weights"])
        return {"loss": loss, **terms}
