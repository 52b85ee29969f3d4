"""Environments in which the model takes several turns, and the tools that it may call there."""

from thinkrl.environments.base import Environment, Step
from thinkrl.environments.tools import ToolEnvironment

__all__ = ["Environment", "Step", "ToolEnvironment"]
