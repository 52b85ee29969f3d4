"""The independent parts of a policy gradient. An online algorithm is a choice of defaults."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from thinkrl.algorithms.aggregation import Aggregation
from thinkrl.algorithms.config import AlgorithmConfig
from thinkrl.algorithms.kl import KLEstimator
from thinkrl.algorithms.objectives import Correction
from thinkrl.algorithms.step_credit import StepCredit
from thinkrl.config.settings import Share

Advantage = Literal[
    "group_mean", "leave_one_out", "running_mean", "reward_to_go", "gae", "siblings"
]
AdvantageScale = Literal["group_std", "batch_std", "whiten", "none"]
Objective = Literal["plain", "clip", "sequence_clip", "sequence_product_clip", "clipped_weight"]
KLPlace = Literal["loss", "reward"]


class PolicyGradientConfig(AlgorithmConfig):
    """The settings of `PolicyGradient`."""

    has_critic: ClassVar[bool] = False

    advantage: Advantage = "group_mean"
    """What a reward is compared with."""
    advantage_scale: AdvantageScale = "group_std"
    """Divide by the group's or the batch's standard deviation, or whiten over all tokens."""
    advantage_eps: PositiveFloat = 1e-6
    """Added to that standard deviation."""
    gamma: Share = 1.0
    """The discount per token, for `reward_to_go` and `gae`."""
    baseline_decay: Share = 0.9
    """How much of `running_mean`'s past each step keeps."""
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
    """Adapt the coefficient of the KL in the reward, to reach this KL per answer."""
    kl_horizon: PositiveInt = 10_000
    """The answers over which that coefficient changes by at most about a fifth."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    mismatch_correction: Correction | None = None
    """Importance weights for the difference between the sampler and the trainer."""
    mismatch_min: NonNegativeFloat = 0.0
    """Their lower bound."""
    mismatch_max: PositiveFloat = 2.0
    """Their upper bound."""
    mask_truncated: bool = False
    """Leave answers that were cut off out of the loss. They still shape the baseline."""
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
    def _weigh_a_tree_by_tokens(cls, values: Any) -> Any:
        is_tree = isinstance(values, dict) and values.get("advantage") == "siblings"
        return {"aggregation": "token_mean", **values} if is_tree else values

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if (self.advantage == "gae") != self.has_critic:
            raise ValueError("the advantage gae goes with a critic, which only ppo and vapo have.")
        if self.advantage_scale.endswith("_std") and not self.compares_groups:
            raise ValueError(f"with {self.advantage}, set advantage_scale to whiten or none.")
        if self.objective == "plain" and self.updates_per_step > 1:
            raise ValueError(
                "the plain objective is right only for the first update from a rollout. "
                "Set objective to clip, or epochs and minibatches to 1."
            )
        if self.objective == "sequence_product_clip" and self.aggregation != "sequence_mean":
            raise ValueError("sequence_product_clip has one loss per row: use sequence_mean.")
        if self.advantage == "siblings" and self.objective.startswith("sequence"):
            raise ValueError("siblings gives each step its own advantage: use a token objective.")
        if self.advantage == "siblings" and self.aggregation == "sequence_mean":
            raise ValueError("a tree's answers share steps, so siblings cannot use sequence_mean.")
        if self.mismatch_min >= self.mismatch_max:
            raise ValueError("mismatch_min must be below mismatch_max.")
        has_clip = self.objective != "plain"
        for is_used, reason, *keys in (
            (self.advantage_scale.endswith("_std"), "without a std", "advantage_eps"),
            (self.advantage in ("reward_to_go", "gae"), f"with {self.advantage}", "gamma"),
            (self.advantage == "running_mean", f"with {self.advantage}", "baseline_decay"),
            (has_clip, "with the plain objective", "clip_low", "clip_high", "dual_clip"),
            (self.objective != "clipped_weight", "with clipped_weight", "dual_clip"),
            (self.aggregation == "constant", f"with {self.aggregation}", "constant_length"),
            (self.kl_coef > 0, "when kl_coef is 0", "kl_in", "kl_estimator", "kl_target"),
            (self.kl_in == "loss", "when kl_in is reward", "kl_estimator"),
            (self.kl_in == "reward", "when kl_in is loss", "kl_target"),
            (self.kl_target, "without kl_target", "kl_horizon"),
            (
                self.mismatch_correction,
                "without mismatch_correction",
                "mismatch_min",
                "mismatch_max",
            ),
            (self.overlong_buffer, "when overlong_buffer is 0", "overlong_penalty"),
            (self.dynamic_sampling, "without dynamic_sampling", "dynamic_sampling_reward"),
        ):
            if not is_used:
                self.reject_unused(reason, *keys)
        return self

    @property
    def compares_groups(self) -> bool:
        """Whether the baseline comes from the other answers to the same prompt."""
        return self.advantage in ("group_mean", "leave_one_out", "siblings")

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0

    @property
    def min_group_size(self) -> int:
        return 2 if self.compares_groups or self.dynamic_sampling else 1

    @property
    def updates_per_step(self) -> int:
        return self.epochs * self.minibatches
