"""Chains and trees of thought, search, and labels for steps."""

from thinkrl.reasoning.batching import run_together
from thinkrl.reasoning.environment import StepEnvironment
from thinkrl.reasoning.explorer import Explorer, Setting
from thinkrl.reasoning.labelling import Labeller
from thinkrl.reasoning.search import Search, choose
from thinkrl.reasoning.thinking import split_thought
from thinkrl.reasoning.tree import Node

__all__ = [
    "Explorer",
    "Labeller",
    "Node",
    "Search",
    "Setting",
    "StepEnvironment",
    "choose",
    "run_together",
    "split_thought",
]
