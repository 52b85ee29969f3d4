"""Training objectives. Look one up in `thinkrl.registry.ALGORITHM_REGISTRY`, or subclass these."""

from thinkrl.algorithms.base import Algorithm, AlgorithmConfig
from thinkrl.algorithms.policy_gradient import PolicyGradient, PolicyGradientConfig

__all__ = ["Algorithm", "AlgorithmConfig", "PolicyGradient", "PolicyGradientConfig"]
