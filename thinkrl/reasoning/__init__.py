"""Chains and trees of thought, search, and labels for steps."""

from thinkrl.reasoning.batching import Work, run_together
from thinkrl.reasoning.beam import StepSearch
from thinkrl.reasoning.environment import StepEnvironment
from thinkrl.reasoning.explorer import Explorer, SearchContext
from thinkrl.reasoning.labelling import Labeller
from thinkrl.reasoning.search import Search, best_first, choose_solution, prune
from thinkrl.reasoning.thinking import split_thought
from thinkrl.reasoning.tree import Node

__all__ = [
    "Explorer",
    "Labeller",
    "Node",
    "Search",
    "SearchContext",
    "StepEnvironment",
    "StepSearch",
    "Work",
    "best_first",
    "choose_solution",
    "prune",
    "run_together",
    "split_thought",
]
