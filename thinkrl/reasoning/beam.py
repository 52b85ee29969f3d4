"""Step beam search, as in OpenR (arXiv 2410.09671)."""

from pydantic import PositiveInt

from thinkrl.reasoning.batching import Work
from thinkrl.reasoning.explorer import Explorer
from thinkrl.reasoning.search import Search, best_first, prune
from thinkrl.reasoning.tree import Node


class StepSearch(Search):
    """A search that grows solutions one step at a time."""

    width: PositiveInt = 4
    """Next steps to sample for a node. Those that are empty, cut off or the same are dropped."""
    max_steps: PositiveInt = 50
    """The most steps in a solution."""
    max_step_tokens: PositiveInt = 128
    """The most tokens in a step."""


class BeamSearch(StepSearch):
    """Keeps the partial solutions whose newest steps score best. A finished one takes its place."""

    beams: PositiveInt = 2
    """Solutions to keep."""

    def run(self, explorer: Explorer) -> Work[list[Node]]:
        """See `Search.run`."""
        live, finished = [explorer.root], list[Node]()
        for _ in range(self.max_steps):
            children = yield from explorer.expand(live, self.width, self.max_step_tokens)
            yield from explorer.score(children)
            kept = best_first(children)[: self.beams - len(finished)]
            prune([child for child in children if child not in kept])
            finished += [node for node in kept if node.status == "finished"]
            live = [node for node in kept if node.status == "open"]
            if not live:
                break
        # If the budget ran out first, a solution that fell off the beam is better than none.
        return finished or [node for node in explorer.root.walk() if node.status == "finished"]
