"""Training objectives. Look one up in `thinkrl.registry.ALGORITHM_REGISTRY`, or subclass these."""

from thinkrl.algorithms.advantages import group_advantages
from thinkrl.algorithms.aggregation import loss_weights, weighted_sum
from thinkrl.algorithms.base import Algorithm
from thinkrl.algorithms.config import AlgorithmConfig
from thinkrl.algorithms.episodes import Episodes
from thinkrl.algorithms.estimators.base import AdvantageEstimator
from thinkrl.algorithms.offline import PairAlgorithm, split_pairs, sum_over_answers
from thinkrl.algorithms.policy_gradient import PolicyGradient
from thinkrl.algorithms.policy_gradient_config import PolicyGradientConfig
from thinkrl.engine.base import Trainable

__all__ = [
    "AdvantageEstimator",
    "Algorithm",
    "AlgorithmConfig",
    "Episodes",
    "PairAlgorithm",
    "PolicyGradient",
    "PolicyGradientConfig",
    "Trainable",
    "group_advantages",
    "loss_weights",
    "split_pairs",
    "sum_over_answers",
    "weighted_sum",
]
