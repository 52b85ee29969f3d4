"""Scorers of completions, and of their steps.

Each is usually a plain function. Subclass `Reward` or `StepScorer` for one that holds state or
works in batches. The built-in ones are in `REWARD_REGISTRY` and `STEP_SCORER_REGISTRY`.
"""

from thinkrl.rewards.base import Failure, Reward, Score, Verdict
from thinkrl.rewards.math.reward import MathReward
from thinkrl.rewards.steps.base import Solution, StepScorer

__all__ = ["Failure", "MathReward", "Reward", "Score", "Solution", "StepScorer", "Verdict"]
