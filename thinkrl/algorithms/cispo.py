"""CISPO: Clipped IS-weight Policy Optimization (MiniMax-M1, arXiv 2506.13585)."""

from pydantic import NonNegativeFloat, PositiveFloat

from thinkrl.algorithms.policy_gradient import PolicyGradient
from thinkrl.algorithms.policy_gradient_config import Objective, PolicyGradientConfig
from thinkrl.config.settings import Share
from thinkrl.engine.config import Beta


class CISPOConfig(PolicyGradientConfig):
    """The paper's settings. It gives no upper bound, so this is TRL's recipe's: a weight of 5."""

    objective: Objective = "clipped_weight"
    clip_low: Share = 1.0
    clip_high: NonNegativeFloat = 4.0
    dynamic_sampling: bool = True
    overlong_buffer: Share = 0.2
    adam_betas: tuple[Beta, Beta] = (0.9, 0.95)
    adam_eps: PositiveFloat = 1e-15


class CISPO(PolicyGradient[CISPOConfig]):
    """Clips a token's importance weight instead of its update, so no token loses its gradient.

    loss = mean over tokens of -sg(min(r, 1 + clip_high)) A logprob, with DAPO's sampling and
    length penalty.
    """

    config_class = CISPOConfig
