"""RLTT: Rewarding Latent Thought Trajectories (arXiv 2602.10520)."""

from collections.abc import Callable
from typing import Any, Literal, Self, get_args

import torch
from pydantic import NonNegativeFloat, ValidationInfo, field_validator, model_validator
from torch import Tensor, nn

from thinkrl.algorithms.aggregation import Aggregation, weighted_sum
from thinkrl.algorithms.policy_gradient import PolicyGradient
from thinkrl.algorithms.policy_gradient_config import Objective, PolicyGradientConfig
from thinkrl.data.batch import Batch
from thinkrl.engine.base import Trainable
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.looped.family import require_loops
from thinkrl.models.policies.base import Policy, Quantity, Scores
from thinkrl.utils.errors import InputError

Weighting = Literal["exit", "uniform", "progressive", "learned"]


class RLTTConfig(PolicyGradientConfig):
    """The paper's settings."""

    objective: Objective = "plain"
    aggregation: Aggregation = "sequence_mean"
    kl_coef: NonNegativeFloat = 0.001
    loop_weights: Weighting | tuple[NonNegativeFloat, ...] = "exit"
    """Each loop's share of the credit: a rule, or a number for each, scaled to add up to 1."""
    detach_exit: bool = True
    """Under `exit`, keep the gradient from reaching the gate through the weights."""
    progressive_power: float = 1.0
    """Under `progressive`, loop t has a weight in proportion to t to this power."""
    loop_learning_rate: NonNegativeFloat = 1e-3
    """Under `learned`, the peak learning rate of the weights."""

    @field_validator("objective", "epochs", "minibatches")
    @classmethod
    def _is_on_policy(cls, value: Any, info: ValidationInfo) -> Any:
        if value != cls.model_fields[str(info.field_name)].default:
            raise ValueError("rltt has no ratio to clip, and makes one update a step. Remove it.")
        return value

    @field_validator("loop_weights", mode="wrap")
    @classmethod
    def _is_a_weighting(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValueError:
            rules = ", ".join(get_args(Weighting))
            raise ValueError(f"it is one of {rules}, or a list of numbers from 0 up.") from None

    @model_validator(mode="after")
    def _check_weighting(self) -> Self:
        if isinstance(self.loop_weights, tuple) and not any(self.loop_weights):
            raise ValueError("loop_weights needs a weight above 0.")
        for weighting, key in (
            ("exit", "detach_exit"),
            ("progressive", "progressive_power"),
            ("learned", "loop_learning_rate"),
        ):
            if self.loop_weights != weighting:
                self.reject_unused(f"unless loop_weights is {weighting}", key)
        return self

    def check_model(self, model: ModelSource) -> None:
        self.depth_of(model)

    def depth_of(self, model: ModelSource | Policy) -> int:
        """Return the number of loops, or raise an `InputError` if the weights do not fit it."""
        depth = require_loops(model, "rltt", instead="grpo")
        if isinstance(self.loop_weights, tuple) and len(self.loop_weights) != depth:
            raise InputError(
                f"algorithm.loop_weights has {len(self.loop_weights)} numbers, but the model runs "
                f"{depth} loops. Give one for each, or set model.looped.depth."
            )
        return depth


class LoopWeights(nn.Module):
    """Weights that are the same for every token: a softmax of `[loops]` logits."""

    def __init__(self, config: RLTTConfig, depth: int) -> None:
        super().__init__()
        logits = torch.zeros(depth)
        if isinstance(config.loop_weights, tuple):
            logits = torch.tensor(config.loop_weights).log()
        elif config.loop_weights == "progressive":
            logits = config.progressive_power * torch.arange(1.0, depth + 1).log()
        self.logits = nn.Parameter(logits, requires_grad=config.loop_weights == "learned")

    def forward(self) -> Tensor:
        """Return `[loops]`, which adds up to 1."""
        return self.logits.softmax(0)


class RLTT(PolicyGradient[RLTTConfig]):
    """Gives every loop of a looped model credit for a completion, and not only the last.

    With A_i as in GRPO, and P_t the distribution that the head gives after loop t,

        loss = mean_i mean_j [-A_i sum_t w_t log P_t(y_ij) + beta k3(policy, reference)].
    """

    config_class = RLTTConfig

    def setup(self) -> None:
        super().setup()
        depth = self.config.depth_of(self.policy)
        self._shared_weights = LoopWeights(self.config, depth).to(self.policy.device)

    def trainables(self) -> dict[str, Trainable]:
        trainables = super().trainables()
        if self.config.loop_weights == "learned":
            trainables["loops"] = Trainable(self._shared_weights, self.config.loop_learning_rate)
        return trainables

    @property
    def quantities(self) -> tuple[Quantity, ...]:
        if self.config.loop_weights == "exit":
            return (*super().quantities, "loop_logprobs", "exit_probs")
        return (*super().quantities, "loop_logprobs")

    def credited_logprobs(self, scores: Scores) -> Tensor:
        """Return the weighted sum of the loops' log-probs. It is not the log of a mixture."""
        return (self._loop_weights(scores) * scores.loop_logprobs).sum(-1)

    def policy_loss(self, part: Batch, scores: Scores) -> dict[str, Tensor]:
        """Also report each loop's mean weight."""
        terms = super().policy_loss(part, scores)
        for loop, weights in enumerate(self._loop_weights(scores).detach().unbind(-1), start=1):
            terms[f"loop_{loop}/weight"] = weighted_sum(weights, part["metric_weights"])
        return terms

    def _loop_weights(self, scores: Scores) -> Tensor:
        """Return w, `[B, T, loops]`."""
        if self.config.loop_weights == "exit":
            return scores.exit_probs.detach() if self.config.detach_exit else scores.exit_probs
        weights: Tensor = self._shared_weights().to(scores.loop_logprobs.device)
        return weights.expand_as(scores.loop_logprobs)
