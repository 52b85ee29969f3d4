"""A deadline for a user's own subclass of `StepScorer`."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from thinkrl.data.records import Task
from thinkrl.rewards.base import Failure
from thinkrl.rewards.calling import as_number, refusing_exit
from thinkrl.rewards.steps.base import Solution, StepScorer
from thinkrl.rewards.steps.prefixes import all_or_failure
from thinkrl.utils.deadlines import DeadlineError, call_within
from thinkrl.utils.errors import describe_exception


class GuardedStepScorer(StepScorer):
    """Fails the solutions of a call that hangs or exits, and those whose scores are no numbers."""

    def __init__(self, scorer: StepScorer, deadline: float) -> None:
        self._scorer, self._deadline = scorer, deadline

    def score(self, solutions: Sequence[Solution]) -> Sequence[Sequence[float] | Failure]:
        try:
            scored = call_within(self._deadline, partial(self._scorer.score, solutions))
        except (DeadlineError, SystemExit) as error:
            return [Failure(describe_exception(error))] * len(solutions)
        return [
            scores if isinstance(scores, Failure) else all_or_failure([*map(as_number, scores)])
            for scores in scored
        ]

    def check(self, task: Task) -> None:
        with refusing_exit("the step scorer's check"):
            self._scorer.check(task)

    def close(self) -> None:
        with suppress(DeadlineError, SystemExit):
            call_within(self._deadline, self._scorer.close)
