"""Automatic step labels: a step is good if rollouts from it still reach the reference answer."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pydantic import PositiveInt

from thinkrl.config.settings import Settings
from thinkrl.reasoning.batching import Work
from thinkrl.reasoning.explorer import Explorer
from thinkrl.rollouts.tree import Node

Labelled = dict[str, Any]

_ALPHA, _BETA, _TYPICAL_LENGTH, _EXPLORATION = 0.5, 0.9, 500, 0.125


class Labeller(Settings):
    """A way to label the steps of one problem: the `labelling` section, and the method itself."""

    name: str = ""
    """`monte_carlo`, `omega_prm` or `FILE.py:CLASS`."""
    solutions: PositiveInt = 4
    """Solutions to sample for a problem."""
    rollouts: PositiveInt = 8
    """Completions from a step. The share of them that is right is its soft label."""

    @abstractmethod
    def run(self, explorer: Explorer) -> Work[list[Labelled]]:
        """Return rows with `steps` and `labels`. It is a generator, as `Search.run` is."""


class MonteCarloLabeller(Labeller):
    """Math-Shepherd (arXiv 2312.08935): completes every step of every solution."""

    def run(self, explorer: Explorer) -> Work[list[Labelled]]:
        """Solutions that share their first steps share those labels."""
        leaves = yield from explorer.complete([explorer.root] * self.solutions)
        leaves = list(dict.fromkeys(leaves))
        estimates = _Estimates(explorer)
        yield from estimates.add([node for leaf in leaves for node in leaf.path], self.rollouts)
        return [row for leaf in leaves if (row := estimates.row(leaf))["steps"]]


class OmegaPRMLabeller(Labeller):
    """OmegaPRM (arXiv 2406.06592): bisects wrong solutions for their first error.

    Only problems with both right and wrong solutions are labelled. The right ones are written too,
    as every step of theirs has been completed to the reference answer.
    """

    solutions: PositiveInt = 32
    searches: PositiveInt = 20
    """The most wrong solutions to bisect for a problem."""

    def run(self, explorer: Explorer) -> Work[list[Labelled]]:
        estimates, root = _Estimates(explorer), explorer.root
        yield from estimates.add([root], self.solutions)
        if not 0 < (estimates.shares[root] or 0) < 1:
            return []
        visits: Counter[Node] = Counter()
        searched: set[Node] = set()
        errors: dict[Node, None] = {}
        for _ in range(self.searches):
            pool = [(s, leaf) for s, leaf in estimates.mixed_failures() if leaf not in searched]
            if not pool:
                break
            lengths = [len(leaf.written_ids) - len(state.written_ids) for state, leaf in pool]
            priorities = [
                omega_priority(estimates.shares[state] or 0, length, visits[state], visits.total())
                for (state, _), length in zip(pool, lengths, strict=True)
            ]
            state, leaf = pool[priorities.index(max(priorities))]
            visits[state] += 1
            searched.add(leaf)
            if error := (yield from self._first_error(estimates, leaf.path[len(state.path) :])):
                errors[error] = None
        right = [leaf for leaf in estimates.leaves[root] if explorer.is_correct(leaf)]
        # A later rollout may have shown that a step was not wrong after all.
        errors = {node: None for node in errors if estimates.label(node) == 0}
        rows = [estimates.row(node) | {"first_error": len(node.steps) - 1} for node in errors]
        return rows + [estimates.row(leaf) | {"first_error": None} for leaf in dict.fromkeys(right)]

    def _first_error(self, estimates: "_Estimates", path: Sequence[Node]) -> Work[Node | None]:
        low, high = 0, len(path) - 1
        while low < high:
            middle = (low + high) // 2
            yield from estimates.add([path[middle]], self.rollouts)
            if (label := estimates.label(path[middle])) is None:
                return None
            low, high = (middle + 1, high) if label > 0 else (low, middle)
        # Running out of tokens, or stopping, is no step that could be labelled wrong.
        is_step = path and path[low].status != "cut_off" and path[low].text.strip()
        yield from estimates.add(path[low : low + 1], self.rollouts)
        return path[low] if is_step else None


def omega_priority(share: float, length: int, visits: int, total_visits: int) -> float:
    """Return Q + U, which prefers short wrong solutions from states that are mostly right."""
    value: float = _ALPHA ** (1 - share) * _BETA ** (length / _TYPICAL_LENGTH)
    return value + _EXPLORATION * math.sqrt(total_visits) / (1 + visits)


class _Estimates:
    """For each probed node, its completions, and the share of the gradable ones that is right."""

    def __init__(self, explorer: Explorer) -> None:
        self._explorer = explorer
        self.leaves: dict[Node, list[Node]] = {}
        self.shares: dict[Node, float | None] = {}
        self._grades: dict[Node, bool | None] = {}

    def add(self, nodes: Sequence[Node], num_rollouts: int) -> Work[None]:
        new = [node for node in dict.fromkeys(nodes) if node not in self.shares]
        starts = [node for node in new if node.status == "open" for _ in range(num_rollouts)]
        leaves = iter((yield from self._explorer.complete(starts)))
        for node in new:
            own = [next(leaves) for _ in range(num_rollouts)] if node.status == "open" else [node]
            self._grades |= {n: self._explorer.is_correct(n) for n in own if n not in self._grades}
            grades = [grade for leaf in own if (grade := self._grades[leaf]) is not None]
            self.leaves[node] = own
            self.shares[node] = sum(grades) / len(grades) if grades else None

    def mixed_failures(self) -> list[tuple[Node, Node]]:
        mixed = (node for node, share in self.shares.items() if share and share < 1)
        return [(n, leaf) for n in mixed for leaf in self.leaves[n] if self._grades[leaf] is False]

    def label(self, node: Node) -> float | None:
        """A right solution through a step counts as one more rollout, if all the others failed."""
        share = self.shares.get(node)
        if share == 0 and any(self._grades.get(below) for below in node.walk()):
            return 1 / (len(self.leaves[node]) + 1)
        return share

    def row(self, leaf: Node) -> Labelled:
        nodes = [node for node in leaf.path if node.text.strip() and node.status != "cut_off"]
        labels = [self.label(node) for node in nodes]
        return {"steps": [node.text.strip() for node in nodes], "labels": labels}
