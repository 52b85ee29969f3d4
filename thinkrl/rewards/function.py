"""Plain functions as rewards, in ThinkRL's form or in TRL's."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cache
from typing import Any

from thinkrl.data.records import Episode, Task
from thinkrl.rewards.base import Failure, Reward, Score
from thinkrl.utils.errors import InputError, describe_exception, suggest

_SUPPLIED = {"completion", "completion_ids", "truncated"}
_SUPPLIED_IN_LISTS = {"prompts", "completions", "completion_ids"}


class FunctionReward(Reward):
    """Calls a user's function, sync or async. The name of a parameter tells its form.

    `f(completion, **row)` scores one answer. It gets the text and the row's columns, and
    `completion_ids` and `truncated` if it names them.

    `f(prompts, completions, completion_ids, **columns)` is TRL's form, and returns a list. For
    chat rows, prompts and completions are lists of messages.

    Args:
        function: The function. Without `**`, it gets only the parameters that it names.
        options: Further keywords for every call.
    """

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._function = function
        self._options = options
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._names = {p.name for p in named}
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        if not self._names & {"completion", "completions", "prompts", "completion_ids"}:
            raise InputError(
                "it needs a parameter named 'completion', as in f(completion, **row), "
                "or 'completions' for TRL's form."
            )
        self._takes_lists = "completion" not in self._names
        supplied = _SUPPLIED_IN_LISTS if self._takes_lists else _SUPPLIED
        for key in options.keys() - (self._names - supplied):
            raise InputError(f"it has no option '{key}'. {suggest(key, self._names - supplied)}")
        required = {p.name for p in named if p.default is p.empty}
        self._required_columns = required - supplied - options.keys()
        self._source_file = _source_file(function)

    def check(self, task: Task) -> None:
        """Check that the row has a column for each parameter without a default."""
        for name in sorted(self._required_columns - task.row.columns.keys()):
            raise InputError(
                f"it takes '{name}', but the row has only: {', '.join(task.row.columns)}. "
                f"Name your column with data.columns.{name}=NAME, or give the parameter a default."
            )

    def score(self, episodes: Sequence[Episode]) -> Sequence[Score]:
        """See `Reward.score`. An exception fails the episodes of that call."""
        if not self._takes_lists:
            return self._call_all([self._arguments(episode) for episode in episodes])
        (scores,) = self._call_all([_list_arguments(episodes)])
        if isinstance(scores, Failure):
            return [scores] * len(episodes)
        listed: Sequence[Score] = scores
        return listed

    def _arguments(self, episode: Episode) -> dict[str, Any]:
        extras = {"completion_ids": episode.completion_ids, "truncated": episode.truncated}
        wanted = {name: value for name, value in extras.items() if name in self._names}
        return {**episode.task.row.columns, "completion": episode.completion, **wanted}

    def _call_all(self, calls: Sequence[Mapping[str, Any]]) -> list[Any]:
        results = [self._call(arguments) for arguments in calls]
        if not any(map(inspect.isawaitable, results)):
            return results

        async def gather() -> list[Any]:
            return await asyncio.gather(*map(self._finish, results))

        return asyncio.run_coroutine_threadsafe(gather(), _event_loop()).result()

    def _call(self, arguments: Mapping[str, Any]) -> Any:
        accepted = {k: v for k, v in arguments.items() if self._takes_all or k in self._names}
        try:
            return self._function(**{**accepted, **self._options})
        except Exception as error:
            return Failure(describe_exception(error, self._source_file))

    async def _finish(self, result: Awaitable[Any] | Any) -> Any:
        try:
            return await result if inspect.isawaitable(result) else result
        except Exception as error:
            return Failure(describe_exception(error, self._source_file))


def _list_arguments(episodes: Sequence[Episode]) -> dict[str, Any]:
    rows = [episode.task.row.columns for episode in episodes]
    names = dict.fromkeys(name for row in rows for name in row if name != "prompt")
    return {
        **{name: [row.get(name) for row in rows] for name in names},
        "prompts": [row["prompt"] for row in rows],
        "completions": [
            episode.completion
            if isinstance(row["prompt"], str)
            else [dict(message) for message in episode.messages[len(episode.task.messages) :]]
            for row, episode in zip(rows, episodes, strict=True)
        ],
        "completion_ids": [episode.completion_ids for episode in episodes],
    }


def _source_file(function: Callable[..., Any]) -> str | None:
    inner = inspect.unwrap(getattr(function, "func", function))
    code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    return code.co_filename if code else None


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop in a thread of its own: notebooks already run one, and clients bind to theirs."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="thinkrl-rewards", daemon=True).start()
    return loop
