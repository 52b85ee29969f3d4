"""SAPO: Soft Adaptive Policy Optimization (arXiv 2511.20347)."""

from thinkrl.algorithms.aggregation import Aggregation
from thinkrl.algorithms.policy_gradient import PolicyGradient
from thinkrl.algorithms.policy_gradient_config import Objective, PolicyGradientConfig


class SAPOConfig(PolicyGradientConfig):
    """The paper's settings."""

    objective: Objective = "soft_gate"
    aggregation: Aggregation = "sequence_mean"


class SAPO(PolicyGradient[SAPOConfig]):
    """Fades a token's gradient out as its ratio leaves 1, where a clip would cut it off.

    loss = mean_i mean_t -(4 / tau) sigmoid(tau (r - 1)) A, with a higher tau where A is negative.
    """

    config_class = SAPOConfig
