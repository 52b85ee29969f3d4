"""What the scorers that rate one step at a time share."""

from abc import abstractmethod
from collections.abc import Sequence

from thinkrl.rewards.base import Failure
from thinkrl.rewards.steps.base import Solution, StepScorer


class PrefixScorer(StepScorer):
    """Rates each distinct prefix once in a call, however many solutions begin with it."""

    @abstractmethod
    def rate_newest(self, prefixes: Sequence[Solution]) -> Sequence[float | Failure]:
        """Return a score for the last step of each."""

    def score(self, solutions: Sequence[Solution]) -> list[list[float] | Failure]:
        """See `StepScorer.score`. A step that fails takes its solutions with it."""
        prefixes: dict[tuple[str, tuple[str, ...]], Solution] = {}
        wanted = []
        for task, steps, start in solutions:
            # Rows cannot be hashed, and any of their columns may bear on the score.
            row = repr(task.row)
            keys = [(row, tuple(steps[: index + 1])) for index in range(start, len(steps))]
            prefixes |= {key: Solution(task, key[1], len(key[1]) - 1) for key in keys}
            wanted.append(keys)
        ratings = dict(zip(prefixes, self.rate_newest(list(prefixes.values())), strict=True))
        return [all_or_failure([ratings[key] for key in keys]) for keys in wanted]


def all_or_failure(ratings: Sequence[float | Failure]) -> list[float] | Failure:
    """Return a solution's ratings, or the first that failed."""
    scores = []
    for rating in ratings:
        if isinstance(rating, Failure):
            return rating
        scores.append(rating)
    return scores
