"""GSPO: Group Sequence Policy Optimization (arXiv 2507.18071)."""

from pydantic import NonNegativeFloat

from thinkrl.algorithms.aggregation import Aggregation
from thinkrl.algorithms.policy_gradient import PolicyGradient
from thinkrl.algorithms.policy_gradient_config import Objective, PolicyGradientConfig
from thinkrl.config.settings import Share


class GSPOConfig(PolicyGradientConfig):
    """The paper's settings. A mean over tokens moves little, so the clip range is tiny."""

    objective: Objective = "sequence_clip"
    clip_low: Share = 0.0003
    clip_high: NonNegativeFloat = 0.0004
    aggregation: Aggregation = "sequence_mean"


class GSPO(PolicyGradient[GSPOConfig]):
    """GRPO that clips whole completions, by the geometric mean of their tokens' ratios.

    s_i = exp(mean_t log r_it), and loss = mean_i -min(s_i A_i, clip(s_i) A_i).
    """

    config_class = GSPOConfig
