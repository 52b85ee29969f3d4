"""RLOO: REINFORCE with a leave-one-out baseline (arXiv 2402.14740)."""

from pydantic import NonNegativeFloat

from thinkrl.algorithms.aggregation import Aggregation
from thinkrl.algorithms.estimators.base import AdvantageScale
from thinkrl.algorithms.policy_gradient import PolicyGradient
from thinkrl.algorithms.policy_gradient_config import KLPlace, Objective, PolicyGradientConfig


class RLOOConfig(PolicyGradientConfig):
    """The paper's settings."""

    advantage: str = "leave_one_out"
    advantage_scale: AdvantageScale = "none"
    objective: Objective = "plain"
    aggregation: Aggregation = "sequence_sum"
    kl_coef: NonNegativeFloat = 0.03
    kl_in: KLPlace = "reward"


class RLOO(PolicyGradient[RLOOConfig]):
    """The plain policy gradient, against the mean reward of the group's other completions.

    With R' the reward less beta times the completion's summed log-ratio to the reference,

        loss = mean_i -(R'_i - mean_(j != i) R'_j) sum_t logprob_it.
    """

    config_class = RLOOConfig
