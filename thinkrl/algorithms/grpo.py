"""GRPO: Group Relative Policy Optimization (DeepSeekMath, arXiv 2402.03300)."""

from pydantic import NonNegativeFloat

from thinkrl.algorithms.aggregation import Aggregation
from thinkrl.algorithms.policy_gradient import PolicyGradient
from thinkrl.algorithms.policy_gradient_config import PolicyGradientConfig


class GRPOConfig(PolicyGradientConfig):
    """The paper's settings."""

    aggregation: Aggregation = "sequence_mean"
    kl_coef: NonNegativeFloat = 0.04


class GRPO(PolicyGradient[GRPOConfig]):
    """Compares each completion with the others for the same prompt, so it needs no critic.

    A_i = (R_i - mean(R)) / std(R) over the group, on every token of completion i, and

        loss = mean_i mean_t [-min(r A_i, clip(r, 1 - e, 1 + e) A_i) + beta k3(policy, reference)].
    """

    config_class = GRPOConfig
