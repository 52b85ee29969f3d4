"""Plain functions as step scorers."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from thinkrl.data.records import Task
from thinkrl.rewards.base import Failure
from thinkrl.rewards.steps.base import Solution
from thinkrl.rewards.steps.prefixes import PrefixScorer
from thinkrl.utils.awaiting import result_of
from thinkrl.utils.errors import InputError, describe_exception, suggest


class FunctionStepScorer(PrefixScorer):
    """Calls `f(steps, **row)`, sync or async, which rates the last of a list of steps.

    Args:
        function: The function. Without `**`, it gets only the columns that it names.
        options: Further keywords for every call.
    """

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._names = {p.name for p in named}
        if "steps" not in self._names:
            raise InputError("it needs a parameter named 'steps', as in f(steps, **row).")
        for key in options.keys() - (self._names - {"steps"}):
            raise InputError(f"it has no option '{key}'. {suggest(key, self._names - {'steps'})}")
        self._function = function
        self._options = options
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._required = {p.name for p in named if p.default is p.empty} - {"steps", *options}
        self._file = getattr(getattr(function, "__code__", None), "co_filename", None)

    def check(self, task: Task) -> None:
        """Check that the row has a column for each parameter without a default."""
        for name in sorted(self._required - task.row.columns.keys()):
            raise InputError(
                f"the step scorer takes '{name}', but the row has only: "
                f"{', '.join(task.row.columns)}. Name your column with data.columns.{name}=NAME, "
                "or give the parameter a default."
            )

    def rate_newest(self, prefixes: Sequence[Solution]) -> list[float | Failure]:
        """See `PrefixScorer.rate_newest`. An exception, or no finite number, is a failure."""
        results = [self._call(prefix) for prefix in prefixes]

        async def gather() -> list[Any]:
            return await asyncio.gather(*map(self._finish, results))

        finished = result_of(gather()) if any(map(inspect.isawaitable, results)) else results
        return [_as_score(result) for result in finished]

    def _call(self, prefix: Solution) -> Any:
        columns = prefix.task.row.columns
        row = {k: v for k, v in columns.items() if self._takes_all or k in self._names}
        try:
            return self._function(**{**row, **self._options, "steps": list(prefix.steps)})
        except Exception as error:
            return Failure(describe_exception(error, self._file))

    async def _finish(self, result: Any) -> Any:
        try:
            return await result if inspect.isawaitable(result) else result
        except Exception as error:
            return Failure(describe_exception(error, self._file))


def _as_score(result: Any) -> float | Failure:
    if isinstance(result, Failure):
        return result
    try:
        if math.isfinite(result):
            return float(result)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    return Failure(f"it returned {result!r:.60}, not a finite number")
