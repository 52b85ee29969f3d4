"""The policy gradient that the online algorithms share."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from thinkrl.algorithms import advantages, objectives
from thinkrl.algorithms.aggregation import on_trained_tokens, token_weights, weighted_sum
from thinkrl.algorithms.base import Algorithm
from thinkrl.algorithms.episodes import Episodes
from thinkrl.algorithms.estimators.base import find_estimator, is_within_groups, within_groups
from thinkrl.algorithms.kl import adapt_kl_coef, kl_estimate
from thinkrl.algorithms.objectives import log_ratio, to_ratio
from thinkrl.algorithms.policy_gradient_config import PolicyGradientConfig
from thinkrl.algorithms.step_credit import process_advantages
from thinkrl.data.batch import Batch
from thinkrl.data.blocks import (
    blocks,
    by_blocks,
    count_by_row,
    rows_by_value,
    trained_entries,
    with_scores,
)
from thinkrl.data.deferred import Derived
from thinkrl.data.records import Episode
from thinkrl.models.kernels.head import at_least_float32
from thinkrl.models.policies.base import Quantity, Scores
from thinkrl.sampling.sampler import SamplingParams
from thinkrl.utils.errors import InputError, suggest
from thinkrl.utils.metrics import describe_parts
from thinkrl.utils.seeding import derive_seed

ConfigT = TypeVar("ConfigT", bound=PolicyGradientConfig)


class PolicyGradient(Algorithm[ConfigT]):
    """Raises the log-probs of tokens in proportion to their advantages.

    Most variants need only a `config_class` with other defaults. For a new baseline, write an
    `AdvantageEstimator`, and for a new surrogate, override `objective`. The arguments are those of
    `Algorithm`.

    Attributes:
        kl_coef: The current weight of the KL, which `kl_target` makes adaptive.
    """

    config_class = PolicyGradientConfig

    def setup(self) -> None:
        self.kl_coef = self.config.kl_coef
        self._estimator = find_estimator(self.config.advantage)(self.config)

    def keeps(self, group: Sequence[Episode]) -> bool:
        """Under dynamic sampling, keep a group only if its rewards differ before any shaping."""
        if not self.config.dynamic_sampling:
            return True
        label = self.config.dynamic_sampling_reward
        if label is not None and label not in group[0].rewards:
            hint = suggest(label, group[0].rewards)
            raise InputError(f"algorithm.dynamic_sampling_reward: no reward '{label}'. {hint}")
        scored = [episode for episode in group if episode.reward is not None]
        return len({e.reward if label is None else e.rewards[label] for e in scored} - {None}) > 1

    def annotate(self, batch: Batch) -> Batch:
        """Add the reference and old log-probs that the settings need, and `advantages`."""
        config = self.config
        batch.require("rewards", *["group_ids"] * config.compares_groups)
        trained = batch["rewards"].isfinite()
        if config.mask_truncated:
            batch.require("truncated")
            trained &= ~batch["truncated"].bool()
        episodes = Episodes(batch)
        rewards = self._shaped_rewards(batch, episodes)
        batch = self.add_old_scores(batch.with_columns(loss_mask=on_trained_tokens(batch, trained)))
        if config.needs_reference:
            batch = with_scores(batch, lambda rows: {"ref_logprobs": self.reference_logprobs(rows)})
        if config.needs_teacher:
            batch = with_scores(
                batch, lambda rows: {"teacher_logprobs": self.teacher_logprobs(rows)}
            )
        joined = self._with_advantages(episodes.join_batch(batch), rewards)
        batch = episodes.split_batch(joined, batch)
        if episodes.have_several_rows and self._needs_whole_episodes:
            batch = batch.with_columns(unit_ids=batch["episode_ids"])
        if config.advantage_scale == "whiten":
            whiten = advantages.whitening(trained_entries(batch, "advantages"))
            inputs = [batch.columns[name] for name in ("advantages", "loss_mask")]
            batch = batch.with_columns(advantages=Derived(whiten, inputs))
        return batch

    def _shaped_rewards(self, batch: Batch, episodes: Episodes) -> Tensor:
        """Normalise each reward if asked to, and add DAPO's soft penalty (arXiv 2503.14476)."""
        config, rewards = self.config, at_least_float32(episodes.join(batch["rewards"]))
        if config.normalize_each_reward:
            batch.require("group_ids")
            parts = [(episodes.join(r), episodes.join(w)) for r, w in batch.reward_parts()]
            groups = episodes.join(batch["group_ids"])
            rewards = advantages.normalized_sum(rewards, parts, groups, config.advantage_eps)
        if not config.overlong_buffer or "max_new_tokens" not in batch:
            return rewards
        lengths = episodes.total(count_by_row(batch, "loss_mask"))
        limit = episodes.join(batch["max_new_tokens"]).to(rewards.dtype)
        buffer = config.overlong_buffer * limit
        overshoot = ((lengths - (limit - buffer)) / buffer).clamp(0, 1)
        return rewards - config.overlong_penalty * overshoot

    def _with_advantages(self, joined: Batch, rewards: Tensor) -> Batch:
        """Call `add_advantages`, on blocks of rows if that is known to give the same."""

        def add(rows: Batch, rewards: Tensor) -> Batch:
            penalties = rewards.new_zeros(rows.shape)
            if self._has_kl("reward"):
                drift = log_ratio(rows["old_logprobs"], rows["ref_logprobs"], rows["loss_mask"])
                penalties = self.kl_coef * drift
            return self.add_advantages(rows, rewards, penalties)

        def added(block: Batch) -> dict[str, Tensor]:
            result = add(block, block["shaped_rewards"])
            return {name: result[name] for name in result if result.differs_in(name, block)}

        if not self._stays_within_groups:
            return add(joined, rewards)
        needs_groups = self.config.compares_groups or "step_rewards" in joined
        groups = joined.get("group_ids") if needs_groups else None
        columns = by_blocks(joined.with_columns(shaped_rewards=rewards), added, groups)
        return joined.with_columns(**columns)

    @property
    def _stays_within_groups(self) -> bool:
        """Whether a row's advantages depend only on its own group."""
        methods = self.add_advantages, self._estimator.estimate, self._estimator.loss_mask
        return self.config.advantage_scale != "batch_std" and all(map(is_within_groups, methods))

    @property
    def _needs_whole_episodes(self) -> bool:
        """A ratio over a sequence, as a subclass's objective may take, spans an episode's rows."""
        ratios = (self.config.objective, self.config.mismatch_correction or "")
        is_own = type(self).objective is not PolicyGradient.objective
        return is_own or any(name.startswith("sequence") for name in ratios)

    def add_old_scores(self, batch: Batch) -> Batch:
        """Add `old_logprobs`, unless the one update can use its own log-probs for them."""
        if self.needs_old_logprobs(batch):
            return with_scores(batch, lambda rows: {"old_logprobs": self.logprobs(rows)})
        return batch

    def needs_old_logprobs(self, batch: Batch) -> bool:
        """Whether the old log-probs need a pass of their own.

        :meta private:
        """
        is_needed = self.config.updates_per_step > 1 or self._has_kl("reward")
        return is_needed and "old_logprobs" not in batch

    @within_groups
    def add_advantages(self, batch: Batch, rewards: Tensor, penalties: Tensor) -> Batch:
        """Add `advantages` `[B, T]`, before any whitening.

        The arguments are those of `AdvantageEstimator.estimate`.
        """
        batch = self._with_estimates(batch, rewards, penalties)
        if "step_rewards" not in batch:
            return batch
        batch.require("step_ends", "group_ids")
        steps = batch["step_rewards"], batch["step_ends"].bool(), batch["group_ids"]
        per_step = process_advantages(*steps, batch["loss_mask"], self.config.step_credit)
        total = batch["advantages"] + self.config.step_reward_coef * per_step
        return batch.with_columns(advantages=total)

    def _with_estimates(self, batch: Batch, rewards: Tensor, penalties: Tensor) -> Batch:
        """Add the estimator's `advantages`, divided by any standard deviation that is asked for."""
        config, totals = self.config, rewards - penalties.sum(1)
        batch = batch.with_columns(loss_mask=(mask := self._estimator.loss_mask(batch)))
        estimates = self._estimator.estimate(batch, rewards, penalties)
        if estimates.shape not in (mask.shape, rewards.shape):
            raise InputError(
                f"The advantage {config.advantage} must return the shape {list(rewards.shape)} or "
                f"{list(mask.shape)}, but returned {list(estimates.shape)}."
            )
        estimates = estimates[:, None] if estimates.ndim == 1 else estimates
        if config.advantage_scale.endswith("_std"):
            peers = batch["group_ids"] * (config.advantage_scale == "group_std")
            stds = advantages.group_stds(totals.to(at_least_float32(estimates).dtype), peers)
            estimates = estimates / (stds[:, None] + config.advantage_eps)
        return batch.with_columns(advantages=torch.where(mask, estimates.to(totals.dtype), 0))

    def minibatches(self, batch: Batch) -> Iterator[Batch]:
        """Shuffle the groups for each epoch. Their rows stay neighbours, to share their prompt."""
        row_numbers = torch.arange(batch.num_rows)
        group_ids, episode_ids = (batch.get(n, row_numbers) for n in ("group_ids", "episode_ids"))
        rows_of, episode_of = rows_by_value(episode_ids), episode_ids.unique(return_inverse=True)[1]
        numbers = episode_of.tolist()
        groups = [sorted({numbers[row] for row in rows}) for rows in rows_by_value(group_ids)]
        rng = np.random.default_rng(derive_seed(self.seed, "minibatches", self.num_updates))
        for _ in range(self.config.epochs):
            order = list(itertools.chain(*(groups[i] for i in rng.permutation(len(groups)))))
            for part in np.array_split(order, max(1, min(self.config.minibatches, len(order)))):
                yield batch.select([row for episode in part for row in rows_of[episode]])

    def weigh(self, batch: Batch) -> Batch:
        """Fix the weights over all rows, then leave out those that have no gradient."""
        config = self.config
        episodes, lengths = Episodes(batch), count_by_row(batch, "loss_mask")
        length: float | Tensor = config.constant_length or SamplingParams().max_new_tokens
        if config.constant_length is None and "max_new_tokens" in batch:
            length = episodes.join(batch["max_new_tokens"])
        weights = episodes.split(token_weights(episodes.total(lengths), config.aggregation, length))
        if config.top_entropy_quantile < 1 and lengths.any():
            batch = self._with_high_entropy(batch)
        others = (
            self._has_kl("loss"),
            config.entropy_coef,
            config.has_critic,
            config.needs_teacher,
        )
        only_advantages = not any(others)
        needed = (count_by_row(batch, "advantages") if only_advantages else lengths).nonzero()[:, 0]
        batch = batch.with_columns(loss_weights=on_trained_tokens(batch, weights)).select(needed)
        weights = token_weights(lengths[needed], "token_mean")
        return batch.with_columns(metric_weights=on_trained_tokens(batch, weights))

    def _with_high_entropy(self, batch: Batch) -> Batch:
        """Mark the tokens at or above the quantile of the whole update, as the policy is now."""
        batch = with_scores(
            batch,
            lambda rows: {"is_high_entropy": self.score(self.policy, rows, ["entropy"]).entropy},
        )
        entropies = torch.cat(trained_entries(batch, "is_high_entropy")).double().cpu().numpy()
        least = float(np.quantile(entropies, 1 - self.config.top_entropy_quantile))
        inputs = [batch.columns["is_high_entropy"]]
        return batch.with_columns(is_high_entropy=Derived(lambda e: e.double() >= least, inputs))

    @property
    def quantities(self) -> tuple[Quantity, ...]:
        """What `policy_loss` needs from the policy."""
        return ("logprobs", "entropy") if self.config.entropy_coef else ("logprobs",)

    def loss(self, part: Batch) -> dict[str, Tensor]:
        return self.policy_loss(part, self.policy.score(part, self.quantities))

    def policy_loss(self, part: Batch, scores: Scores) -> dict[str, Tensor]:
        """Return the objective, plus the KL term, minus the entropy bonus."""
        config, mask, logprobs = self.config, part["loss_mask"], scores.logprobs
        # On-policy, the old log-probs are these very ones, and need no pass of their own.
        old_logprobs = part.get("old_logprobs", logprobs).detach()
        log_ratios = log_ratio(logprobs, old_logprobs, mask)
        credited = self.credited_logprobs(scores)
        episodes = Episodes(part)
        estimates, per_token_metrics = self._advantages(part, old_logprobs)
        joined = map(episodes.join, (credited, log_ratios, estimates, mask))
        per_token, per_token_metrics["clip_fraction"] = map(episodes.split, self.objective(*joined))
        if config.mismatch_correction or "sampler_logprobs" in part:
            part.require("sampler_logprobs")
            gap = log_ratio(old_logprobs, part["sampler_logprobs"], mask)
            per_token_metrics["mismatch_gap"] = gap.abs()
        if config.mismatch_correction:
            bounds = config.mismatch_min, config.mismatch_max
            weights = objectives.mismatch_weights(
                episodes.join(gap), config.mismatch_correction, *bounds
            )
            per_token_metrics["mismatch_weight"] = weights = episodes.split(weights)
            per_token = per_token * weights
        policy_loss = weighted_sum(per_token, part["loss_weights"])
        if self._has_kl("loss"):
            drift = log_ratio(logprobs, part["ref_logprobs"], mask)
            kl = kl_estimate(drift, config.kl_estimator, to_ratio(log_ratios))
            per_token, per_token_metrics["kl"] = per_token + self.kl_coef * kl, kl
        if config.entropy_coef:
            per_token = per_token - config.entropy_coef * scores.entropy
            per_token_metrics["entropy"] = scores.entropy
        return {
            "loss": weighted_sum(per_token, part["loss_weights"]),
            "policy_loss": policy_loss,
            **{n: weighted_sum(v, part["metric_weights"]) for n, v in per_token_metrics.items()},
        }

    def _advantages(self, part: Batch, old_logprobs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the advantages that the objective gets, and any per-token metrics."""
        estimates, metrics = part["advantages"], {}
        if self.config.needs_teacher:
            taught = part["loss_mask"]
            taught = taught & part["has_teacher"][:, None] if "has_teacher" in part else taught
            metrics["teacher_kl"] = kl = log_ratio(old_logprobs, part["teacher_logprobs"], taught)
            estimates = estimates - self.config.teacher_coef * kl
        if "is_high_entropy" in part:
            estimates = estimates * part["is_high_entropy"]
        return estimates, metrics

    def credited_logprobs(self, scores: Scores) -> Tensor:
        """Return the log-probs `[B, T]` that an advantage multiplies."""
        return scores.logprobs

    def objective(
        self, logprobs: Tensor, log_ratios: Tensor, advantages: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each token's loss, and where clipping acted. All tensors are `[B, T]`."""
        config = self.config
        bounds = config.clip_low, config.clip_high
        match config.objective:
            case "plain":
                return -advantages * logprobs, torch.zeros_like(mask)
            case "clipped_weight":
                ratio = to_ratio(log_ratios)
                return objectives.clipped_weight_objective(logprobs, ratio, advantages, *bounds)
            case "soft_gate":
                ratio, taus = to_ratio(log_ratios), config.gate_temperatures
                return objectives.soft_gate_objective(ratio, advantages, *taus), torch.zeros_like(
                    mask
                )
            case "sequence_clip":
                ratio = objectives.sequence_ratio(log_ratios, mask)
            case "sequence_product_clip":
                ratio = to_ratio(log_ratios.sum(1, keepdim=True))
            case "clip":
                ratio = to_ratio(log_ratios)
        return objectives.clipped_objective(ratio, advantages, *bounds, config.dual_clip)

    def after_update(self, batch: Batch) -> dict[str, float]:
        """Update the estimator and the adaptive KL coefficient, for the next rollout."""
        config, episodes = self.config, Episodes(batch)
        metrics = _describe_advantages(trained_entries(batch, "advantages"))
        if "rewards" in batch:
            self._estimator.after_update(episodes.join(batch["rewards"]))
        if self._has_kl("reward") and (lengths := count_by_row(batch, "loss_mask")).any():
            names = "old_logprobs", "ref_logprobs", "loss_mask"
            drifts = (log_ratio(*map(batch.select(r).__getitem__, names)) for r in blocks(batch))
            kl = float(sum(drift.sum() for drift in drifts))
            num_rows = int(episodes.total(lengths).count_nonzero())
            metrics |= {"kl": kl / int(lengths.sum()), "kl_coef": self.kl_coef}
            if config.kl_target is not None and math.isfinite(kl):
                num_new = num_rows / config.epochs
                self.kl_coef = adapt_kl_coef(
                    self.kl_coef, kl / num_rows, config.kl_target, num_new, config.kl_horizon
                )
        return metrics

    def state_dict(self) -> dict[str, Any]:
        baseline = list(self._estimator.state)
        return {**super().state_dict(), "kl_coef": self.kl_coef, "baseline": baseline}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state. A fixed KL coefficient follows the config."""
        super().load_state_dict(state)
        self._estimator.state = list(state["baseline"]) or self._estimator.state
        if self.config.kl_target is not None:
            self.kl_coef = state["kl_coef"] or self.kl_coef

    def _has_kl(self, place: str) -> bool:
        return self.config.kl_coef > 0 and self.config.kl_in == place


def _describe_advantages(parts: Sequence[Tensor]) -> dict[str, float]:
    """Heavy tails here mean that a few tokens decide the update. Undefined metrics are left out."""
    moments = describe_parts(parts)
    metrics = {f"advantage/{name}": getattr(moments, name) for name in ("std", "kurtosis")}
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
