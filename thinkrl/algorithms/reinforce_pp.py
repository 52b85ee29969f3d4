"""REINFORCE++ and its baseline variant (arXiv 2501.03262)."""

from pydantic import NonNegativeFloat

from thinkrl.algorithms.estimators.base import AdvantageScale
from thinkrl.algorithms.kl import KLEstimator
from thinkrl.algorithms.policy_gradient import PolicyGradient
from thinkrl.algorithms.policy_gradient_config import KLPlace, PolicyGradientConfig


class ReinforcePPConfig(PolicyGradientConfig):
    """The defaults of the authors' library."""

    advantage: str = "reward_to_go"
    advantage_scale: AdvantageScale = "whiten"
    kl_coef: NonNegativeFloat = 0.01
    kl_in: KLPlace = "reward"


class ReinforcePP(PolicyGradient[ReinforcePPConfig]):
    """PPO without a critic: rewards-to-go, whitened over the whole batch.

    A_t = whiten(sum_(s >= t) r_s), where r holds the KL penalty and the final reward.
    """

    config_class = ReinforcePPConfig


class ReinforcePPBaselineConfig(PolicyGradientConfig):
    """The defaults of the authors' library."""

    advantage_scale: AdvantageScale = "whiten"
    kl_coef: NonNegativeFloat = 0.01
    kl_estimator: KLEstimator = "k2"


class ReinforcePPBaseline(PolicyGradient[ReinforcePPBaselineConfig]):
    """REINFORCE++ with the group's mean taken off first.

    A_t = whiten(R_i - mean(R)). The scale comes from the batch, and not from one small group.
    """

    config_class = ReinforcePPBaselineConfig
