"""The parts for writing a search, a kind of problem, or a labeller of steps.

`thinkrl.reason` and `thinkrl.label_steps` run them. The built-in ones are in `SEARCH_REGISTRY`,
`PROBLEM_REGISTRY` and `LABELLER_REGISTRY`.
"""

from thinkrl.reasoning.batching import Work
from thinkrl.reasoning.explorer import Explorer
from thinkrl.reasoning.labelling import Labeller
from thinkrl.reasoning.problem import Problem
from thinkrl.reasoning.search import Search, StepSearch, best_first, prune
from thinkrl.rollouts.tree import Node
from thinkrl.utils.reasoning import split_thought

__all__ = [
    "Explorer",
    "Labeller",
    "Node",
    "Problem",
    "Search",
    "StepSearch",
    "Work",
    "best_first",
    "prune",
    "split_thought",
]
