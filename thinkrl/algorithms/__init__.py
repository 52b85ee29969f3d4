"""Training objectives. Look one up in `thinkrl.registry.ALGORITHM_REGISTRY`, or subclass these."""

from thinkrl.algorithms.base import Algorithm, AlgorithmConfig
from thinkrl.algorithms.offline import PairAlgorithm
from thinkrl.algorithms.policy_gradient import PolicyGradient
from thinkrl.algorithms.policy_gradient_config import PolicyGradientConfig

__all__ = [
    "Algorithm",
    "AlgorithmConfig",
    "PairAlgorithm",
    "PolicyGradient",
    "PolicyGradientConfig",
]
