"""Ways of playing a task out: in one turn, or in several with an environment."""

from thinkrl.environments.base import Environment, Step
from thinkrl.environments.rollout import Rollout, SingleTurnRollout
from thinkrl.environments.tools import ToolEnvironment

__all__ = ["Environment", "Rollout", "SingleTurnRollout", "Step", "ToolEnvironment"]
