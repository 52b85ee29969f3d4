"""Rollouts: tasks and a sampler in, groups of episodes out."""

from thinkrl.environments.rollout import Rollout, SingleTurnRollout

__all__ = ["Rollout", "SingleTurnRollout"]
