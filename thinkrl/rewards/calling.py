"""Calling a user's function by the names of its parameters, and reading what it returns."""

import asyncio
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from thinkrl.rewards.base import Failure
from thinkrl.utils.awaiting import result_of
from thinkrl.utils.errors import InputError, describe_exception, suggest


class UserFunction:
    """A function, sync or async, whose exceptions become failures.

    Args:
        function: The function. Without `**`, it gets only the arguments that it names.
        options: Further keywords for every call.

    Attributes:
        names: Its parameters that a keyword can fill.
        required: Those that have neither a default nor an option.
    """

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.names = {p.name for p in named}
        self.required = {p.name for p in named if p.default is p.empty} - options.keys()
        self._function = function
        self._options = options
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._source_file = _source_file(function)

    def check_options(self, supplied: Collection[str]) -> None:
        """Refuse an option that is no parameter, or is one of those that the caller supplies."""
        free = self.names - set(supplied)
        for key in self._options.keys() - free:
            raise InputError(f"it has no option '{key}'. {suggest(key, free)}")

    def check_columns(
        self, subject: str, columns: Mapping[str, Any], supplied: Collection[str]
    ) -> None:
        """Refuse a row that leaves a required parameter unfilled."""
        for name in sorted(self.required - {*supplied, *columns}):
            raise InputError(
                f"{subject} takes '{name}', but the row has only: {', '.join(columns)}. "
                f"Name your column with data.columns.{name}=NAME, or give the parameter a default."
            )

    def call_all(self, calls: Sequence[Mapping[str, Any]]) -> list[Any]:
        """Return each call's result or `Failure`. The calls of an async function overlap."""
        results = [self._call(arguments) for arguments in calls]
        if not any(map(inspect.isawaitable, results)):
            return results

        async def gather() -> list[Any]:
            return await asyncio.gather(*map(self._finish, results))

        finished: list[Any] = result_of(gather())
        return finished

    def _call(self, arguments: Mapping[str, Any]) -> Any:
        accepted = {k: v for k, v in arguments.items() if self._takes_all or k in self.names}
        try:
            return self._function(**{**accepted, **self._options})
        except Exception as error:
            return Failure(describe_exception(error, self._source_file))

    async def _finish(self, result: Any) -> Any:
        try:
            return await result if inspect.isawaitable(result) else result
        except Exception as error:
            return Failure(describe_exception(error, self._source_file))


def as_number(value: Any, wanted: str = "a finite number") -> float | Failure:
    """Return a result as a finite float, or else a `Failure` that says what was `wanted`."""
    if isinstance(value, Failure):
        return value
    try:
        if not isinstance(value, str) and math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    return Failure(f"it returned {value!r:.60}, which is not {wanted}")


def _source_file(function: Callable[..., Any]) -> str | None:
    inner = inspect.unwrap(getattr(function, "func", function))
    code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    return code.co_filename if code else None
