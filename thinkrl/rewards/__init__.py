"""Scorers. A reward is usually a plain function; subclass `Reward` for one that holds state."""

from thinkrl.rewards.base import Failure, Reward, Verdict

__all__ = ["Failure", "Reward", "Verdict"]
