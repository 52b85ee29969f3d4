"""Step beam search, as in OpenR (arXiv 2410.09671)."""

from pydantic import PositiveInt

from thinkrl.reasoning.batching import Work
from thinkrl.reasoning.explorer import Explorer
from thinkrl.reasoning.search import StepSearch, best_first, prune
from thinkrl.rollouts.tree import Node


class BeamSearch(StepSearch):
    """Keeps the partial solutions whose newest steps score best. A finished one takes its place."""

    beams: PositiveInt = 2
    """Solutions to keep."""

    def run(self, explorer: Explorer) -> Work[list[Node]]:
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
