"""PPO: Proximal Policy Optimization (arXiv 1707.06347), as InstructGPT uses it (2203.02155)."""

from collections.abc import Collection
from typing import Any, Self, TypeVar

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor
from transformers import PreTrainedModel

from thinkrl.algorithms.advantages import gae, token_rewards
from thinkrl.algorithms.aggregation import weighted_sum
from thinkrl.algorithms.base import Saveable
from thinkrl.algorithms.critic import check_critic_model, make_critic
from thinkrl.algorithms.estimators.base import (
    AdvantageEstimator,
    AdvantageScale,
    is_within_groups,
    within_groups,
)
from thinkrl.algorithms.objectives import value_objective
from thinkrl.algorithms.policy_gradient import PolicyGradient
from thinkrl.algorithms.policy_gradient_config import KLPlace, PolicyGradientConfig
from thinkrl.algorithms.step_credit import step_gae
from thinkrl.config.settings import ModelName, Share
from thinkrl.data.batch import Batch
from thinkrl.data.blocks import with_scores
from thinkrl.engine.base import Trainable
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.base import Policy, Quantity
from thinkrl.utils.errors import InputError


class PPOConfig(PolicyGradientConfig):
    """InstructGPT's settings, and those of the critic."""

    has_critic = True

    advantage: str = "gae"
    advantage_scale: AdvantageScale = "whiten"
    kl_coef: NonNegativeFloat = 0.02
    kl_in: KLPlace = "reward"
    gae_lambda: Share = 0.95
    """1 credits each token with the whole return; lower values trust the critic more."""
    share_trunk: bool | None = None
    """Make the critic a head on the policy's trunk, not a model. By default, under an adapter."""
    critic_model: ModelName | None = None
    """A reward model or a saved critic to start from. By default, the policy's trunk."""
    critic_trust_remote_code: bool = False
    """Run Python code that comes with that model."""
    critic_learning_rate: NonNegativeFloat = 1e-5
    """The peak learning rate of the critic, or of its head."""
    critic_warmup_steps: NonNegativeInt | None = 0
    """Steps at the start in which only the critic learns. Null is VAPO's 50, or a quarter of a
    shorter run; without the trainer, it is none."""
    value_clip: PositiveFloat | None = 0.2
    """How far a value gains from moving within one rollout. Null is off."""
    value_coef: PositiveFloat = 1.0
    """The weight of the value loss. It matters where the trunk is shared."""

    @property
    def num_frozen_steps(self) -> int:
        return self.critic_warmup_steps or 0

    def for_run_of(self, num_steps: int) -> Self:
        if self.critic_warmup_steps is None:
            return self.model_copy(update={"critic_warmup_steps": min(50, num_steps // 4)})
        if self.critic_warmup_steps >= num_steps:
            raise InputError(
                f"algorithm.critic_warmup_steps is {self.critic_warmup_steps}, so the policy would "
                f"never be updated in {num_steps} steps. Lower it, or raise train.steps."
            )
        return self

    def check_model(self, model: ModelSource) -> None:
        check_critic_model(self.critic_model, model, self.critic_trust_remote_code)


class GAE(AdvantageEstimator):
    """Generalised advantage estimation from the critic's values, by token or by step."""

    needs_critic = True
    reads = ("gamma",)
    config: PPOConfig

    @within_groups
    def estimate(self, batch: Batch, rewards: Tensor, penalties: Tensor) -> Tensor:
        return _gae(self.config, batch, rewards, penalties, batch["gae_lambdas"])[0]


def _gae(
    config: PPOConfig, batch: Batch, rewards: Tensor, penalties: Tensor, lam: float | Tensor
) -> tuple[Tensor, Tensor]:
    """Return the advantages and the returns."""
    mask, values = batch["loss_mask"], batch["old_values"]
    per_token = token_rewards(rewards, mask, penalties)
    if "step_rewards" in batch:
        ends, coef = batch["step_ends"].bool(), config.step_reward_coef
        per_token = per_token + coef * torch.where(ends, batch["step_rewards"], 0)
        if config.step_credit == "step":
            return step_gae(per_token, values, ends, mask, config.gamma, lam)
    advantages = gae(per_token, values, mask, config.gamma, lam)
    return advantages, advantages + values


ConfigT = TypeVar("ConfigT", bound=PPOConfig)


class PPO(PolicyGradient[ConfigT]):
    """Learns a critic, which gives each token an advantage of its own.

    A token's reward is minus beta times its log-ratio to the reference, plus R on the last token.
    A = whiten(GAE) goes into the clipped objective, and the critic is fitted to GAE + V.

    It takes the arguments of `Algorithm`, and a `critic`: a sequence classifier with one label, in
    place of what the settings would make.

    Attributes:
        critic: A `ScalarPolicy`, or the `ValueHead` on the policy's trunk.
    """

    config_class = PPOConfig

    def __init__(
        self,
        model: PreTrainedModel | Policy,
        ref_model: PreTrainedModel | Policy | None = None,
        *,
        critic: PreTrainedModel | Policy | None = None,
        **options: Any,
    ) -> None:
        self._given_critic = critic
        super().__init__(model, ref_model, **options)

    def setup(self) -> None:
        super().setup()
        start = self.config.critic_model if self._given_critic is None else self._given_critic
        self.critic = make_critic(
            self.policy, start, self.config.share_trunk, self.config.critic_trust_remote_code
        )

    def trainables(self) -> dict[str, Trainable]:
        critic = Trainable(self.critic, self.config.critic_learning_rate)
        return {**super().trainables(), "critic": critic}

    def frozen_trainables(self) -> Collection[str]:
        """Hold the policy still while the critic warms up."""
        num_warmup_updates = self.config.num_frozen_steps * self.config.updates_per_step
        return ("policy",) if self.num_updates < num_warmup_updates else ()

    def outputs(self) -> dict[str, Saveable]:
        return {**super().outputs(), "critic": self.critic}

    def add_old_scores(self, batch: Batch) -> Batch:
        """Add `old_values`, and on a shared trunk get any `old_logprobs` from the same pass."""
        if isinstance(self.critic, Policy):
            return super().add_old_scores(self._with_old(batch, self.critic, ["values"]))
        want: list[Quantity] = (
            ["values", "logprobs"] if self.needs_old_logprobs(batch) else ["values"]
        )
        return self._with_old(batch, self.policy, want)

    def _with_old(self, batch: Batch, policy: Policy, want: list[Quantity]) -> Batch:
        def score(rows: Batch) -> dict[str, Tensor]:
            return {f"old_{n}": c for n, c in self.score(policy, rows, want).quantities.items()}

        return with_scores(batch, score)

    @property
    def _stays_within_groups(self) -> bool:
        return super()._stays_within_groups and is_within_groups(self.lambdas)

    @within_groups
    def lambdas(self, lengths: Tensor) -> tuple[float | Tensor, float | Tensor]:
        """Return GAE's lambda for the advantages and for the critic's targets.

        Args:
            lengths: `[B]`, each completion's tokens, or its steps under `step_credit: step`.
        """
        return self.config.gae_lambda, self.config.gae_lambda

    @within_groups
    def add_advantages(self, batch: Batch, rewards: Tensor, penalties: Tensor) -> Batch:
        """Add `advantages`, and the critic's `returns`, which are taken before whitening."""
        actions = batch["loss_mask"]
        if "step_rewards" in batch:
            batch.require("step_ends")
            if self.config.step_credit == "step":
                actions = actions & batch["step_ends"].bool()
        policy_lambda, critic_lambda = self.lambdas(actions.sum(1))
        _, returns = _gae(self.config, batch, rewards, penalties, critic_lambda)
        batch = batch.with_columns(gae_lambdas=policy_lambda * torch.ones_like(rewards))
        return self._with_estimates(batch, rewards, penalties).with_columns(returns=returns)

    def loss(self, part: Batch) -> dict[str, Tensor]:
        """Return the policy's loss plus the critic's."""
        is_warming_up = "policy" in self.frozen_trainables()
        want = () if is_warming_up else self.quantities
        if isinstance(self.critic, Policy):
            values = self.critic.score(part, ("values",)).values
            terms = {} if is_warming_up else super().loss(part)
        else:
            scores = self.policy.score(part, (*want, "values"))
            values = scores.values
            terms = {} if is_warming_up else self.policy_loss(part, scores)
        errors = value_objective(
            values, part["old_values"], part["returns"], self.config.value_clip
        )
        value_loss = weighted_sum(errors, part["loss_weights"])
        return {
            **terms,
            "loss": terms.get("loss", 0) + self.config.value_coef * value_loss,
            "value_loss": value_loss,
            "value": weighted_sum(values, part["metric_weights"]),
        }
