"""Name-to-class tables. Looking a name up is what imports its code."""

from thinkrl.registry.algorithms import ALGORITHM_REGISTRY
from thinkrl.registry.base import Registry
from thinkrl.registry.environments import ENVIRONMENT_REGISTRY
from thinkrl.registry.rewards import REWARD_REGISTRY
from thinkrl.registry.tasks import TASK_REGISTRY

__all__ = [
    "ALGORITHM_REGISTRY",
    "ENVIRONMENT_REGISTRY",
    "REWARD_REGISTRY",
    "TASK_REGISTRY",
    "Registry",
]
