"""Plain functions as step scorers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from thinkrl.data.records import Task
from thinkrl.rewards.base import Failure
from thinkrl.rewards.calling import UserFunction, as_number
from thinkrl.rewards.steps.base import Solution
from thinkrl.rewards.steps.prefixes import PrefixScorer
from thinkrl.utils.deadlines import DEFAULT_DEADLINE
from thinkrl.utils.errors import InputError


class FunctionStepScorer(PrefixScorer):
    """Calls `f(steps, **row)`, sync or async, which rates the last of a list of steps.

    Args:
        function: The function. Without `**`, it gets only the columns that it names.
        options: Further keywords for every call.
        deadline: The most seconds for one call.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        options: Mapping[str, Any],
        deadline: float = DEFAULT_DEADLINE,
    ) -> None:
        self._function = UserFunction(function, options, deadline)
        if "steps" not in self._function.names:
            raise InputError("it needs a parameter named 'steps', as in f(steps, **row).")
        self._function.check_options({"steps"})

    def check(self, task: Task) -> None:
        """Check that the row has a column for each parameter without a default."""
        self._function.check_columns("the step scorer", task.row.columns, {"steps"})

    def rate_newest(self, prefixes: Sequence[Solution]) -> list[float | Failure]:
        """See `PrefixScorer.rate_newest`. An exception, or no finite number, is a failure."""
        calls = [{**prefix.task.row.columns, "steps": list(prefix.steps)} for prefix in prefixes]
        return [as_number(result) for result in self._function.call_all(calls)]
