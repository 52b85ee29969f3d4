"""What a step scorer takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from thinkrl.data.records import Task
from thinkrl.rewards.base import Failure, first_failure


class Solution(NamedTuple):
    """The steps of a solution, or those so far.

    Attributes:
        task: What was asked. The question is its row's `prompt`.
        steps: Their texts, without separators.
        start: The first step to score. Those before it have been scored already.
    """

    task: Task
    steps: tuple[str, ...]
    start: int = 0


class StepScorer(ABC):
    """Rates steps from 0 to 1. Its constructor takes the other keys of `step_scorer`."""

    @abstractmethod
    def score(self, solutions: Sequence[Solution]) -> Sequence[Sequence[float] | Failure]:
        """Return a score for each of `steps[start:]`, which depends on no later step."""

    def check(self, task: Task) -> None:  # noqa: B027
        """Raise an `InputError` if the task could not be scored. Runs before the model loads."""

    def close(self) -> None:  # noqa: B027
        """Release processes or connections."""


class PrefixScorer(StepScorer):
    """Rates each distinct prefix once in a call. A step that fails takes its solutions with it."""

    @abstractmethod
    def rate_newest(self, prefixes: Sequence[Solution]) -> Sequence[float | Failure]:
        """Return a score for the last step of each."""

    def score(self, solutions: Sequence[Solution]) -> list[list[float] | Failure]:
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


def all_or_failure(ratings: list[Any]) -> list[float] | Failure:
    """Return a solution's ratings, or the first that failed."""
    return first_failure(ratings) or ratings
