"""The `step_scorer` section of a config, and the wrappers of a user's own scorer."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from thinkrl.config.user_code import UserCodeConfig
from thinkrl.data.records import Task
from thinkrl.registry import STEP_SCORER_REGISTRY
from thinkrl.rewards.base import Failure
from thinkrl.rewards.calling import Function, UserFunction, as_number, refusing_exit
from thinkrl.rewards.steps.base import PrefixScorer, Solution, StepScorer, all_or_failure
from thinkrl.utils.deadlines import DeadlineError, call_within
from thinkrl.utils.errors import InputError, blaming, describe_exception


class StepScorerConfig(UserCodeConfig):
    """What rates steps. Other keys go to the scorer, and a bare name needs no braces."""

    name: str | Callable[..., Any] | StepScorer
    """A registered name, `FILE.py:FUNCTION`, or from Python the function itself."""

    def build(self) -> StepScorer:
        """Import the scorer, and give it its options. No weights load until it scores."""
        wrap = partial(FunctionStepScorer, deadline=self.deadline)
        with blaming(f"step_scorer '{self.import_path}'"):
            scorer: StepScorer = self._instantiate(STEP_SCORER_REGISTRY, StepScorer, wrap)
        # A function's calls each have a deadline of their own.
        if isinstance(scorer, FunctionStepScorer) or self.deadline_of(scorer) is None:
            return scorer
        return GuardedStepScorer(scorer, self.deadline)


class FunctionStepScorer(PrefixScorer):
    """Calls `f(steps, **row)`, which rates the last step. The arguments are `UserFunction`'s."""

    def __init__(self, function: Function, options: Mapping[str, Any], deadline: float) -> None:
        self._function = UserFunction(function, options, deadline)
        if "steps" not in self._function.names:
            raise InputError("it needs a parameter named 'steps', as in f(steps, **row).")
        self._function.check_options({"steps"})

    def check(self, task: Task) -> None:
        self._function.check_columns("the step scorer", task.row.columns, {"steps"})

    def rate_newest(self, prefixes: Sequence[Solution]) -> list[float | Failure]:
        calls = [{**prefix.task.row.columns, "steps": list(prefix.steps)} for prefix in prefixes]
        return [as_number(result) for result in self._function.call_all(calls)]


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
