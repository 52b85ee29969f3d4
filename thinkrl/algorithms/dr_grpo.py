"""Dr. GRPO: GRPO Done Right (arXiv 2503.20783)."""

from thinkrl.algorithms.aggregation import Aggregation
from thinkrl.algorithms.estimators.base import AdvantageScale
from thinkrl.algorithms.policy_gradient import PolicyGradient
from thinkrl.algorithms.policy_gradient_config import PolicyGradientConfig


class DrGRPOConfig(PolicyGradientConfig):
    """The paper's settings."""

    advantage_scale: AdvantageScale = "none"
    aggregation: Aggregation = "constant"


class DrGRPO(PolicyGradient[DrGRPOConfig]):
    """GRPO without its two biases: no division by the completion's length or the group's std.

    A_i = R_i - mean(R), and the loss is summed over tokens and divided by the token limit.
    """

    config_class = DrGRPOConfig
