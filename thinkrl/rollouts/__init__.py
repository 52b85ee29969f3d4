"""Rollouts: the ways in which a sampler turns tasks into episodes."""

from thinkrl.rollouts.base import Groups, Rollout, Seeds

__all__ = ["Groups", "Rollout", "Seeds"]
