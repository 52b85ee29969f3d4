"""REINFORCE (Williams, 1992)."""

from thinkrl.algorithms.aggregation import Aggregation
from thinkrl.algorithms.estimators.base import AdvantageScale
from thinkrl.algorithms.policy_gradient import PolicyGradient
from thinkrl.algorithms.policy_gradient_config import KLPlace, Objective, PolicyGradientConfig


class ReinforceConfig(PolicyGradientConfig):
    """The plain policy gradient, with a moving baseline."""

    advantage: str = "running_mean"
    advantage_scale: AdvantageScale = "none"
    objective: Objective = "plain"
    aggregation: Aggregation = "sequence_sum"
    kl_in: KLPlace = "reward"


class Reinforce(PolicyGradient[ReinforceConfig]):
    """The plain policy gradient, against a running mean of past rewards. It needs no groups.

    loss = mean_i -(R_i - b) sum_t logprob_it
    """

    config_class = ReinforceConfig
