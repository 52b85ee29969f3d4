"""Calling a user's function by the names of its parameters, and reading what it returns."""

import asyncio
import inspect
import itertools
import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from thinkrl.rewards.base import Failure
from thinkrl.utils.awaiting import in_background
from thinkrl.utils.deadlines import USER_ERRORS, Caller, DeadlineError, deadline_for_each
from thinkrl.utils.errors import InputError, describe_exception, suggest
from thinkrl.utils.limits import MAX_REWARD

Function = Callable[..., Any]


class UserFunction:
    """A function, sync or async, for which raising, exiting or hanging is a failure.

    Args:
        function: The function. Without `**`, it gets only the arguments that it names.
        options: Further keywords for every call.
        deadline: The most seconds for one call.

    Attributes:
        names: Its parameters that a keyword can fill.
        required: Those that have neither a default nor an option.
    """

    def __init__(self, function: Function, options: Mapping[str, Any], deadline: float) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.names = {p.name for p in named}
        self.required = {p.name for p in named if p.default is p.empty} - options.keys()
        self._function, self._options, self._deadline = function, options, deadline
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
        with deadline_for_each(self._deadline) as within:
            results = [self._call(arguments, within) for arguments in calls]
        return self._await_all(results) if any(map(inspect.isawaitable, results)) else results

    def takes(self, name: str) -> bool:
        """Return whether the function is given an argument of this name."""
        return self._takes_all or name in self.names

    def bound(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        """Return the function with those of the arguments that it takes, and the options."""
        accepted = {name: value for name, value in arguments.items() if self.takes(name)}
        return partial(self._function, **{**accepted, **self._options})

    def describe(self, error: BaseException) -> str:
        """Describe what a call has raised, with the line of the function's file."""
        return describe_exception(error, self._source_file)

    def _call(self, arguments: Mapping[str, Any], within: Caller) -> Any:
        try:
            return within(self.bound(arguments))
        except USER_ERRORS as error:
            return Failure(self.describe(error))

    def _await_all(self, results: Sequence[Any]) -> list[Any]:
        """The deadline starts anew whenever a call returns, as calls may queue for a server."""
        finished: dict[int, Any] = {}
        returns = threading.Semaphore(0)

        async def finish(index: int, result: Any) -> None:
            try:
                finished[index] = await result if inspect.isawaitable(result) else result
            except USER_ERRORS as error:
                finished[index] = Failure(self.describe(error))
            returns.release()

        async def finish_all() -> None:
            await asyncio.gather(*itertools.starmap(finish, enumerate(results)))

        late = Failure(describe_exception(DeadlineError.after(self._deadline)))
        with in_background(finish_all()):
            for _ in results:
                if not returns.acquire(timeout=min(self._deadline, threading.TIMEOUT_MAX)):
                    break
            return [finished.get(index, late) for index in range(len(results))]


@contextmanager
def refusing_exit(subject: str) -> Iterator[None]:
    """Turn a call of `sys.exit` in the block into an `InputError`."""
    try:
        yield
    except SystemExit as error:
        raise InputError(f"{subject} called sys.exit({error.code!r}). Remove that.") from error


def as_number(value: Any, wanted: str = "a finite number") -> float | Failure:
    """Return a result as a finite float, or else a `Failure` that says what was `wanted`."""
    if isinstance(value, Failure):
        return value
    try:
        if not isinstance(value, str) and math.isfinite(value):
            if abs(float(value)) > MAX_REWARD:
                return Failure(f"{float(value):.3g} is too large for float32: scale it down")
            return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    return Failure(f"it returned {value!r:.60}, which is not {wanted}")


def _source_file(function: Function) -> str | None:
    inner = inspect.unwrap(getattr(function, "func", function))
    code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    return code.co_filename if code else None
