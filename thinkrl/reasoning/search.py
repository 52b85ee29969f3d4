"""What the searches share, and the two that sample whole solutions."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Literal, get_args

from pydantic import PositiveInt

from thinkrl.config.settings import Settings
from thinkrl.evaluation.voting import majority_vote
from thinkrl.reasoning.batching import Work
from thinkrl.reasoning.explorer import Explorer
from thinkrl.rollouts.tree import Node

Vote = Literal["majority_vote", "prm_min_max", "prm_min_vote", "prm_last_max", "prm_last_vote"]
VOTES: tuple[Vote, ...] = get_args(Vote)


class Search(Settings):
    """A way to look for solutions: the `search` section of a config, and the method itself.

    A subclass declares its further keys as fields, and writes `run`.
    """

    name: str = ""
    """A registered name, or `FILE.py:CLASS`."""
    budget: PositiveInt | None = None
    """The most tokens to generate for one problem."""
    vote: Vote = "prm_last_max"
    """How the final answer is chosen among the solutions that were found."""

    @property
    def needs_scorer(self) -> bool:
        """Whether it calls the step scorer."""
        return True

    @abstractmethod
    def run(self, explorer: Explorer) -> Work[list[Node]]:
        """Grow the tree, and return the solutions that vote. One may be listed several times.

        It is a generator, which calls the explorer as in `yield from explorer.expand(...)`.
        """


class StepSearch(Search):
    """A search that grows solutions one step at a time."""

    width: PositiveInt = 4
    """Next steps to sample for a node. Those that are empty, cut off or the same are dropped."""
    max_steps: PositiveInt = 50
    """The most steps in a solution."""
    max_step_tokens: PositiveInt = 128
    """The most tokens in a step."""


class ChainOfThought(Search):
    """Samples whole solutions. With several, their majority is self-consistency (2203.11171)."""

    samples: PositiveInt = 1
    """Solutions to sample."""
    vote: Vote = "majority_vote"

    @property
    def needs_scorer(self) -> bool:
        return self.vote != "majority_vote"

    def run(self, explorer: Explorer) -> Work[list[Node]]:
        leaves = yield from explorer.complete([explorer.root] * self.samples)
        if self.needs_scorer:
            yield from explorer.score([leaf for leaf in leaves if leaf.status == "finished"])
        return leaves


class BestOfN(ChainOfThought):
    """Samples whole solutions, and has the step scorer weigh them (arXiv 2305.20050)."""

    samples: PositiveInt = 8
    vote: Vote = "prm_min_vote"

    @property
    def needs_scorer(self) -> bool:
        return True


def choose_solution(explorer: Explorer, solutions: Sequence[Node], vote: Vote) -> Node | None:
    """Return the solution that wins a vote. Those without a final answer or a score abstain.

    `min` and `last` reduce a solution's step scores to one. `max` then takes the best solution,
    and `vote` the final answer with the largest sum. A tie goes to the first.
    """
    weights = [_weight(node, vote) for node in solutions]
    answers = [
        None if weight is None else explorer.answer(node)
        for node, weight in zip(solutions, weights, strict=True)
    ]
    numbers = [weight or 0.0 for weight in weights]
    if vote.endswith("max"):
        voters = (index for index, answer in enumerate(answers) if answer is not None)
        winner = max(voters, key=numbers.__getitem__, default=None)
    else:
        winner = majority_vote(answers, equivalent=explorer.problem.equivalent, weights=numbers)
    return None if winner is None else solutions[winner]


def best_first(nodes: Sequence[Node]) -> list[Node]:
    """Return the nodes that have a score, from the highest down. Equals keep their order."""
    return sorted((n for n in nodes if n.score is not None), key=lambda node: -(node.score or 0))


def prune(nodes: Sequence[Node]) -> None:
    """Mark steps that a search has given up."""
    for node in nodes:
        node.status = "pruned" if node.status == "open" else node.status


def _weight(node: Node, vote: Vote) -> float | None:
    if vote == "majority_vote":
        return 1.0
    scores = [step.score for step in node.path if step.score is not None]
    if node.score is None:
        return None
    return min(scores) if "min" in vote else node.score
