"""Name-to-class tables. Looking a name up is what imports its code."""

from thinkrl.registry.algorithms import ADVANTAGE_REGISTRY, ALGORITHM_REGISTRY
from thinkrl.registry.base import Registry
from thinkrl.registry.environments import ENVIRONMENT_REGISTRY
from thinkrl.registry.families import FAMILY_REGISTRY
from thinkrl.registry.reasoning import LABELLER_REGISTRY, PROBLEM_REGISTRY, SEARCH_REGISTRY
from thinkrl.registry.rewards import REWARD_REGISTRY
from thinkrl.registry.rollouts import ROLLOUT_REGISTRY
from thinkrl.registry.step_scorers import STEP_SCORER_REGISTRY
from thinkrl.registry.tasks import TASK_REGISTRY
from thinkrl.registry.watchers import CALLBACK_REGISTRY, TRACKER_REGISTRY

__all__ = [
    "ADVANTAGE_REGISTRY",
    "ALGORITHM_REGISTRY",
    "CALLBACK_REGISTRY",
    "ENVIRONMENT_REGISTRY",
    "FAMILY_REGISTRY",
    "LABELLER_REGISTRY",
    "PROBLEM_REGISTRY",
    "REWARD_REGISTRY",
    "ROLLOUT_REGISTRY",
    "SEARCH_REGISTRY",
    "STEP_SCORER_REGISTRY",
    "TASK_REGISTRY",
    "TRACKER_REGISTRY",
    "Registry",
]
