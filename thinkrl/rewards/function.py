"""Plain functions as rewards, in ThinkRL's form or in TRL's."""

import inspect
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import TrainerState

from thinkrl.data.records import Episode, Task, Trace, answered
from thinkrl.rewards.base import Failure, Reward, Score
from thinkrl.rewards.calling import Function, UserFunction
from thinkrl.utils.errors import InputError

_PARTS = {"completion_content", "completion_reasoning"}
_SUPPLIED = {"completion", "completion_ids", "truncated", "turns", *_PARTS}
_LISTS = {"prompts", "completions", "completion_ids"}
_SUPPLIED_IN_LISTS = {*_LISTS, *_PARTS, "trainer_state", "log_metric", "log_extra"}
# A function that takes one of these scores completions.
_SCORED = {"completion", "completion_content", *_LISTS}
_MADE_UP = ("42", "<think>Let me see.</think> <answer>\\boxed{42}</answer>\n#### 42", "{}")


@dataclass(frozen=True)
class Noted:
    """A score, with what a function in TRL's form has logged beside it."""

    score: Any
    notes: Mapping[str, Any]
    metrics: Mapping[str, float]


class FunctionReward(Reward):
    """Calls a user's function, sync or async. The name of a parameter tells its form.

    `f(completion, **row)` scores one completion. It gets the text and the row's columns, and
    `completion_ids`, `truncated` and `turns` if it names them. In either form it may also name
    `completion_content` and `completion_reasoning`, which are the text's two parts.

    `f(prompts, completions, completion_ids, **columns)` is TRL's form, and returns a list. For
    chat rows, prompts and completions are lists of messages. A column that a row lacks is None
    there, as in a `datasets` table. It also gets `trainer_state`, `log_metric` and `log_extra`.

    Args:
        function: The function. Without `**`, it gets only the parameters that it names.
        options: Further keywords for every call.
        num_steps: The length of the run, for `trainer_state.max_steps`.
        deadline: The most seconds for one call.
    """

    def __init__(
        self, function: Function, options: Mapping[str, Any], num_steps: int, deadline: float
    ) -> None:
        self._num_steps = num_steps
        self._seen_columns: dict[str, None] = {}
        self._original = function
        self._function = UserFunction(function, options, deadline)
        if not self._function.names & _SCORED:
            raise InputError(
                "it needs a parameter named 'completion', as in f(completion, **row), "
                "or 'completions' for TRL's form. If it returns the reward function, give its "
                "arguments as further keys."
            )
        self._takes_lists = "completion" not in (names := self._function.names) and (
            "completion_content" not in names or not names.isdisjoint(("completions", "prompts"))
        )
        supplied = _SUPPLIED_IN_LISTS if self._takes_lists else _SUPPLIED
        self._function.check_options(supplied)
        self._required_columns = self._function.required - supplied

    def check(self, task: Task) -> None:
        self._seen_columns |= dict.fromkeys(task.row.columns)
        if not self._takes_lists:
            self._function.check_columns("it", task.row.columns, _SUPPLIED)

    def check_columns(self, subject: str) -> None:
        """After `check` has seen every row, refuse a parameter that none of them fills."""
        for name in sorted(self._required_columns - self._seen_columns.keys()):
            raise InputError(
                f"{subject} takes '{name}', but no row has such a column. Name yours "
                f"with data.columns.{name}=NAME, or give the parameter a default."
            )

    def rehearse(self, subject: str, task: Task) -> None:
        """Stop only for a failure that is the same for any completion, and so is the code's."""
        trace = Trace(task.prompt_ids, (True,) * len(task.prompt_ids), finish_reason="stop_token")
        reasons = set()
        for text in _MADE_UP:
            scores = self.score([answered(task, text, trace)])
            if not (isinstance(scores, list) and scores and isinstance(scores[0], Failure)):
                return
            reasons.add(scores[0].reason)
        if len(reasons) == 1:
            raise InputError(
                f"{subject} failed on every made-up completion of {task.row.place}: "
                f"{reasons.pop()}. Fix it, or set rehearse: false if it needs real completions."
            )

    def score(self, episodes: Sequence[Episode]) -> Sequence[Score]:
        """An exception fails the episodes of that call."""
        lacks_ids = any(e.completion and not e.num_completion_tokens for e in episodes)
        if lacks_ids and "completion_ids" in self._function.required:
            failure = Failure("it takes completion_ids, but the completions have no tokens")
            return [failure] * len(episodes)
        if not self._takes_lists:
            return self._function.call_all([self._arguments(episode) for episode in episodes])
        log, version = _Log(), episodes[0].traces[0].policy_version if episodes[0].traces else 0
        arguments = _list_arguments(episodes, [*self._seen_columns, *self._required_columns]) | {
            "trainer_state": TrainerState(global_step=version or 0, max_steps=self._num_steps),
            "log_metric": log.add_metric,
            "log_extra": log.add_column,
        }
        for name in _PARTS & self._function.names:
            arguments[name] = [_parts(episode)[name] for episode in episodes]
        (scores,) = self._function.call_all([arguments])
        if isinstance(scores, Failure):
            return [scores] * len(episodes)
        listed: Sequence[Score] = log.attach_to(scores)
        return listed

    def state_dict(self) -> dict[str, Any]:
        """Return the state of a callable object that has one. A module's is only its weights."""
        save = getattr(self._original, "state_dict", None)
        return {} if save is None or isinstance(self._original, nn.Module) else dict(save())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if load := getattr(self._original, "load_state_dict", None):
            load(state)

    def _arguments(self, episode: Episode) -> dict[str, Any]:
        names = self._function.names
        extras = {
            "completion_ids": episode.completion_ids if "completion_ids" in names else None,
            "truncated": episode.truncated,
            "turns": [dict(message) for message in episode.turns],
            **(_parts(episode) if names & _PARTS else {}),
        }
        wanted = {name: value for name, value in extras.items() if name in names}
        return {**episode.task.row.columns, "completion": episode.completion, **wanted}


def is_factory(function: Function, options: Mapping[str, Any]) -> bool:
    """Whether a function takes just `options`, and no completion, as TRL's `get_..._reward` do."""
    parameters = inspect.signature(function).parameters
    if parameters.keys() & _SCORED:
        return False
    # A `**` counts as required, so a reward whose parameter is misnamed is not called.
    required = {name for name, p in parameters.items() if p.default is p.empty}
    return required <= options.keys()


class _Log:
    """What one call passes to `log_metric` and `log_extra`."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = {}
        self._columns: dict[str, list[Any]] = {}

    def add_metric(self, name: str, value: float) -> None:
        self._metrics.setdefault(name, []).append(float(value))

    def add_column(self, column: str, values: Sequence[Any]) -> None:
        self._columns.setdefault(column, []).extend(values)

    def attach_to(self, scores: Any) -> Any:
        if not isinstance(scores, list):
            return scores
        # TRL takes NaN for None.
        scores = [None if isinstance(s, float) and math.isnan(s) else s for s in scores]
        if not (self._metrics or self._columns):
            return scores
        metrics = {name: statistics.fmean(values) for name, values in self._metrics.items()}
        return [
            Noted(score, {k: v[i] for k, v in self._columns.items() if i < len(v)}, metrics)
            for i, score in enumerate(scores)
        ]


def _parts(episode: Episode) -> dict[str, str]:
    reply, reasoning = episode.reply.strip(), episode.reasoning.strip()
    return {"completion_content": reply, "completion_reasoning": reasoning}


def _list_arguments(episodes: Sequence[Episode], known: Sequence[str]) -> dict[str, Any]:
    rows = [episode.task.row.columns for episode in episodes]
    names = dict.fromkeys(name for row in (known, *rows) for name in row if name != "prompt")
    return {
        **{name: [row.get(name) for row in rows] for name in names},
        "prompts": [row["prompt"] for row in rows],
        "completions": [
            episode.completion
            if isinstance(row["prompt"], str)
            else [dict(message) for message in episode.turns]
            for row, episode in zip(rows, episodes, strict=True)
        ],
        "completion_ids": [episode.completion_ids for episode in episodes],
    }
