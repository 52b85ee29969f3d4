"""The independent parts of a policy gradient. An online algorithm is a choice of defaults."""

from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from thinkrl.algorithms.aggregation import Aggregation
from thinkrl.algorithms.estimators.base import AdvantageConfig, find_estimator
from thinkrl.algorithms.kl import KLEstimator
from thinkrl.algorithms.objectives import Correction
from thinkrl.algorithms.step_credit import StepCredit
from thinkrl.config.settings import Share
from thinkrl.utils.errors import InputError

Objective = Literal[
    "plain", "clip", "sequence_clip", "sequence_product_clip", "clipped_weight", "soft_gate"
]
KLPlace = Literal["loss", "reward"]


class PolicyGradientConfig(AdvantageConfig):
    """The settings of `PolicyGradient`."""

    # A server's log-probs are not quite the trainer's.
    vllm_defaults: ClassVar = {"mismatch_correction": "token_truncate"}

    step_reward_coef: NonNegativeFloat = 1.0
    """The weight of a `step_scorer`'s rewards against the outcome's."""
    step_credit: StepCredit = "token"
    """Whether a step's reward is credited token by token, or to the step as one action."""
    objective: Objective = "clip"
    """How an advantage becomes a loss."""
    clip_low: Share = 0.2
    """How far the ratio may fall below 1."""
    clip_high: NonNegativeFloat = 0.2
    """How far the ratio may rise above 1."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Where the advantage is negative, also cap the ratio at this."""
    gate_temperatures: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.05)
    """How fast `soft_gate` fades a gradient out, for a positive and for a negative advantage."""
    top_entropy_quantile: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Apply the objective only to this share of an update's tokens, those of the highest entropy
    (arXiv 2506.01939). Below 1, it costs a forward pass."""
    normalize_each_reward: bool = False
    """Standardise each reward within its group before the weighted sum (GDPO, arXiv 2601.05242).
    `advantage_scale` is then `batch_std` by default."""
    teacher_coef: NonNegativeFloat = 0.0
    """Add this times the teacher's log-prob less the policy's to each token's advantage."""
    aggregation: Aggregation = "token_mean"
    """How per-token losses are averaged."""
    constant_length: PositiveInt | None = None
    """What the `constant` aggregation divides by. By default, `rollout.max_new_tokens`."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the reference. At 0, no reference is kept."""
    kl_in: KLPlace = "loss"
    """Whether the KL is a term of the loss, or is taken off each token's reward as k1."""
    kl_estimator: KLEstimator = "k3"
    """How the KL in the loss is estimated."""
    kl_target: PositiveFloat | None = None
    """Adapt the coefficient of the KL in the reward, to reach this KL per completion."""
    kl_horizon: PositiveInt = 10_000
    """The completions over which that coefficient changes by at most about a fifth."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    mismatch_correction: Correction | None = None
    """Importance weights for the difference between the sampler and the trainer."""
    mismatch_min: NonNegativeFloat = 0.0
    """Their lower bound."""
    mismatch_max: PositiveFloat = 2.0
    """Their upper bound."""
    mask_truncated: bool = False
    """Leave completions that were cut off out of the loss. They still shape the baseline."""
    overlong_buffer: Share = 0.0
    """Over this last share of `rollout.max_new_tokens`, a penalty grows from 0 to its full size."""
    overlong_penalty: PositiveFloat = 1.0
    """That full size."""
    dynamic_sampling: bool = False
    """Replace each group whose rewards are all equal with one for a new prompt."""
    dynamic_sampling_reward: str | None = None
    """The label of the one reward to test, such as `math`. By default, the weighted sum."""
    epochs: PositiveInt = 1
    """Passes over each batch of rollouts."""
    minibatches: PositiveInt = 1
    """Updates in each pass."""

    @model_validator(mode="before")
    @classmethod
    def _with_implied_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        name, implied = values.get("advantage", cls.model_fields["advantage"].default), {}
        with suppress(InputError):  # The field's own validator reports a wrong name.
            estimator = find_estimator(str(name))
            if estimator.needs_tree:
                implied["aggregation"] = "token_mean"
            if estimator.is_scaled:
                implied["advantage_scale"] = "none"
            elif estimator.compares_groups and values.get("normalize_each_reward") is True:
                implied["advantage_scale"] = "batch_std"
        return implied | values

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        name, estimator = self.advantage, find_estimator(self.advantage)
        if estimator.needs_critic and not self.has_critic:
            raise ValueError(f"the advantage {name} needs a critic, which only ppo and vapo have.")
        if self.has_critic and not estimator.needs_critic:
            raise ValueError(f"the advantage {name} would leave the critic unused. Use gae.")
        if self.advantage_scale.endswith("_std") and not self.compares_groups:
            raise ValueError(f"with {name}, set advantage_scale to whiten or none.")
        if self.objective == "plain" and self.updates_per_step > 1:
            raise ValueError(
                "the plain objective is right only for the first update from a rollout. "
                "Set objective to clip, or epochs and minibatches to 1."
            )
        if self.objective == "sequence_product_clip" and self.aggregation != "sequence_mean":
            raise ValueError("sequence_product_clip has one loss per row: use sequence_mean.")
        if estimator.needs_tree and self.objective.startswith("sequence"):
            raise ValueError(f"{name} gives each step its own advantage: use a token objective.")
        if estimator.needs_tree and self.aggregation == "sequence_mean":
            raise ValueError(f"a tree's rows share steps, so {name} cannot use sequence_mean.")
        if self.teacher_coef and self.dynamic_sampling:
            raise ValueError(
                "dynamic_sampling drops groups of equal reward, which the teacher can still teach. "
                "Set it to false."
            )
        is_shaped = self.overlong_buffer or (self.kl_coef and self.kl_in == "reward")
        if estimator.is_scaled and (is_shaped or self.normalize_each_reward):
            raise ValueError(
                f"{name} divides by the mean reward, so none may be negative. Set overlong_buffer "
                "to 0, kl_in to loss, and normalize_each_reward to false."
            )
        if self.mismatch_min >= self.mismatch_max:
            raise ValueError("mismatch_min must be below mismatch_max.")
        has_clip, is_corrected = "clip" in self.objective, self.mismatch_correction
        has_std = self.advantage_scale.endswith("_std") or self.normalize_each_reward
        for is_used, reason, *keys in (
            (has_std, "without a std", "advantage_eps"),
            ("gamma" in estimator.reads, f"with {name}", "gamma"),
            ("baseline_decay" in estimator.reads, f"with {name}", "baseline_decay"),
            (
                has_clip,
                f"with the {self.objective} objective",
                "clip_low",
                "clip_high",
                "dual_clip",
            ),
            (self.objective == "soft_gate", "without soft_gate", "gate_temperatures"),
            (self.objective != "clipped_weight", "with clipped_weight", "dual_clip"),
            (self.aggregation == "constant", f"with {self.aggregation}", "constant_length"),
            (self.kl_coef > 0, "when kl_coef is 0", "kl_in", "kl_estimator", "kl_target"),
            (self.kl_in == "loss", "when kl_in is reward", "kl_estimator"),
            (self.kl_in == "reward", "when kl_in is loss", "kl_target"),
            (self.kl_target, "without kl_target", "kl_horizon"),
            (is_corrected, "without mismatch_correction", "mismatch_min", "mismatch_max"),
            (self.overlong_buffer, "when overlong_buffer is 0", "overlong_penalty"),
            (self.dynamic_sampling, "without dynamic_sampling", "dynamic_sampling_reward"),
        ):
            if not is_used:
                self.reject_unused(reason, *keys)
        return self

    @property
    def compares_groups(self) -> bool:
        """Whether the baseline comes from the other completions of the same prompt."""
        return find_estimator(self.advantage).compares_groups

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0

    @property
    def needs_teacher(self) -> bool:
        return self.teacher_coef > 0

    @property
    def scores_as_sampled(self) -> bool:
        return True

    @property
    def needs_sampler_logprobs(self) -> bool:
        return self.mismatch_correction is not None

    @property
    def needs_tree(self) -> bool:
        return find_estimator(self.advantage).needs_tree

    @property
    def masks_truncated(self) -> bool:
        return self.mask_truncated

    @property
    def min_group_size(self) -> int:
        return (
            2 if self.compares_groups or self.dynamic_sampling or self.normalize_each_reward else 1
        )

    @property
    def updates_per_step(self) -> int:
        return self.epochs * self.minibatches

    def check_step_rewards(self, are_given: bool) -> None:
        if not are_given:
            self.reject_unused("without a step_scorer", "step_reward_coef", "step_credit")
