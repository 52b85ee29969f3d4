"""DAPO: Decoupled Clip and Dynamic Sampling Policy Optimization (arXiv 2503.14476)."""

from pydantic import NonNegativeFloat

from thinkrl.algorithms.aggregation import Aggregation
from thinkrl.algorithms.policy_gradient import PolicyGradient
from thinkrl.algorithms.policy_gradient_config import PolicyGradientConfig
from thinkrl.config.settings import Share


class DAPOConfig(PolicyGradientConfig):
    """The paper's settings. Its buffer is 4,096 of 20,480 tokens."""

    clip_high: NonNegativeFloat = 0.28
    dynamic_sampling: bool = True
    aggregation: Aggregation = "token_mean"
    overlong_buffer: Share = 0.2


class DAPO(PolicyGradient[DAPOConfig]):
    """GRPO for long reasoning, without a KL term and with four techniques.

    1. Clip-higher lets unlikely tokens grow, against entropy collapse.
    2. Dynamic sampling replaces groups that are all right or all wrong.
    3. The loss is a mean over tokens, so a long completion's tokens count fully.
    4. A penalty grows as a completion nears the token limit.
    """

    config_class = DAPOConfig
