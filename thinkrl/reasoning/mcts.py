"""Monte Carlo tree search with pUCT (arXiv 1911.08265), over steps as in OpenR (2410.09671)."""

import math

from pydantic import NonNegativeFloat, PositiveInt

from thinkrl.reasoning.batching import Work
from thinkrl.reasoning.explorer import Explorer
from thinkrl.reasoning.search import StepSearch, prune
from thinkrl.rollouts.tree import Node

_BASE = 19652


class MCTS(StepSearch):
    """Descends to a finished step again and again, and adds its score to every node on the way."""

    paths: PositiveInt = 8
    """Descents. Each one that finishes has a vote."""
    exploration: NonNegativeFloat = 1.25
    """The weight of a step's prior against its value."""

    def run(self, explorer: Explorer) -> Work[list[Node]]:
        leaves = []
        for _ in range(self.paths):
            node = yield from self._descend(explorer)
            is_finished = node.status == "finished"
            for visited in (explorer.root, *node.path):
                visited.visits += 1
                visited.total_value += (node.score or 0.0) if is_finished else 0.0
            if is_finished:
                leaves.append(node)
            elif node is explorer.root:
                break
            else:
                prune([node])
        return leaves

    def priority(self, child: Node, parent_visits: int) -> float:
        """Return Q + c P sqrt(N) / (1 + n). Q is the child's score until it has been visited."""
        weight = self.exploration + math.log((parent_visits + _BASE + 1) / _BASE)
        value = child.score if child.value is None else child.value
        return (value or 0.0) + weight * child.prior * math.sqrt(parent_visits) / (1 + child.visits)

    def _descend(self, explorer: Explorer) -> Work[Node]:
        """Return a finished step, or one from which there is no way on."""
        node = explorer.root
        for _ in range(self.max_steps):
            if not node.children:
                children = yield from explorer.expand([node], self.width, self.max_step_tokens)
                yield from explorer.score(children)
            options = [
                child
                for child in node.children
                if child.status in ("open", "finished") and child.score is not None
            ]
            if not options:
                break
            priorities = [self.priority(child, node.visits) for child in options]
            node = options[priorities.index(max(priorities))]
            if node.status == "finished":
                break
        return node
