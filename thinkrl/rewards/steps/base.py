"""What a step scorer takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from thinkrl.data.records import Task
from thinkrl.rewards.base import Failure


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
