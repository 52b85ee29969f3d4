"""The `rewards` section of a config, and the weighted sum that it describes."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import ConfigDict, ValidationError, field_serializer, model_validator

from thinkrl.data.records import Episode, Task, Trace
from thinkrl.registry import REWARD_REGISTRY
from thinkrl.rewards.base import Failure, Reward, Score
from thinkrl.rewards.function import FunctionReward
from thinkrl.utils.errors import InputError, describe_exception, suggest
from thinkrl.utils.logging import WarnOnce
from thinkrl.utils.ranks import ALONE, Ranks
from thinkrl.utils.settings import Settings

_MADE_UP_ANSWERS = ("42", "<think>Let me see.</think> <answer>\\boxed{42}</answer>\n#### 42", "{}")


class RewardConfig(Settings):
    """One entry of `rewards`. Other keys go to the reward, and a bare name needs no braces."""

    model_config = ConfigDict(extra="allow", arbitrary_types_allowed=True)

    name: str | Callable[..., Any] | Reward
    """A registered name, `FILE.py:FUNCTION`, or from Python the function itself."""
    weight: float = 1.0
    """Its factor in the sum."""
    label: str | None = None
    """Its name in the logs. By default, the function's."""
    rehearse: bool = True
    """Call a function on a made-up answer before the model loads, to see if it always raises."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str | Reward) or callable(value) else value

    @field_serializer("name")
    def _as_import_path(self, name: Any, info: Any) -> Any:
        if isinstance(name, str) or info.mode != "json":
            return name
        named = getattr(name, "func", name)
        named = named if hasattr(named, "__qualname__") else type(named)
        return f"{named.__module__}:{named.__qualname__}"

    @property
    def default_label(self) -> str:
        """The last part of the name."""
        path: str = self.model_dump(mode="json", include={"name"})["name"]
        return path.rpartition(":")[2].rpartition(".")[2].strip("<>")

    def build(self) -> Reward:
        """Import the reward, and give it its options."""
        target = REWARD_REGISTRY[self.name] if isinstance(self.name, str) else self.name
        options = self.model_extra or {}
        if inspect.isclass(target):
            target, options = _construct(target, options), {}
        if isinstance(target, Reward):
            if options:
                raise InputError(f"it is built already, so it cannot take {', '.join(options)}.")
            return target
        if not callable(target):
            raise InputError(f"it is a {type(target).__name__}, not a function.")
        return FunctionReward(target, options)


def _construct(reward_class: type, options: dict[str, Any]) -> Any:
    parameters = inspect.signature(reward_class).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        for key in options.keys() - parameters.keys():
            raise InputError(f"it has no option '{key}'. {suggest(key, [*parameters, 'weight'])}")
    try:
        return reward_class(**options)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"its option '{fault['loc'][0]}': {fault['msg']}.") from error
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"it could not be built: {describe_exception(error)}.") from error


class WeightedRewards:
    """Scores episodes with several rewards, and keeps each one's score beside the sum.

    Args:
        configs: The `rewards` section.
        max_failure_rate: Stop if a reward fails on more than this share of one call's episodes.
        ranks: The processes. Each scores a share of the groups, and gets all the scores.
    """

    def __init__(
        self, configs: Sequence[RewardConfig], max_failure_rate: float = 0.5, ranks: Ranks = ALONE
    ) -> None:
        self._ranks = ranks
        self._rewards: dict[str, Reward] = {}
        self._weights: dict[str, float] = {}
        self._unrehearsed: list[str] = []
        self._max_failure_rate = max_failure_rate
        self._warn = WarnOnce()
        for number, config in enumerate(configs, start=1):
            label = config.label or config.default_label
            if label in self._rewards:
                label = f"{label}_{number}"
            with _blaming(f"Reward '{label}'"):
                self._rewards[label] = config.build()
            self._weights[label] = config.weight
            if config.rehearse and isinstance(self._rewards[label], FunctionReward):
                self._unrehearsed.append(label)

    def check(self, task: Task) -> None:
        """Check that every reward could score this task."""
        for label, reward in self._rewards.items():
            with _blaming(f"{task.row.place}: reward '{label}' cannot score this row"):
                reward.check(task)
        while self._unrehearsed:
            self._rehearse(self._unrehearsed.pop(0), task)

    def score(self, groups: Sequence[Sequence[Episode]]) -> list[list[Episode]]:
        """Return the groups with their rewards filled in.

        Raises:
            InputError: A reward failed too often.
        """
        episodes = [episode for group in groups for episode in group]
        columns = {}
        for label in self._rewards:
            scores = self._ranks.spread(partial(self._score_with, label), groups, "scoring answers")
            self._check_failures(label, scores, episodes)
            columns[label] = iter(scores)
        return [
            [self._combine(e, {label: next(c) for label, c in columns.items()}) for e in group]
            for group in groups
        ]

    def close(self) -> None:
        """Close every reward."""
        for reward in self._rewards.values():
            reward.close()

    def _rehearse(self, label: str, task: Task) -> None:
        """Stop only for a failure that is the same whatever the answer, and so is the code's."""
        trace = Trace(task.prompt_ids, (True,) * len(task.prompt_ids), finish_reason="stop_token")
        reasons = set()
        for text in _MADE_UP_ANSWERS:
            episode = Episode(
                task, (*task.messages, {"role": "assistant", "content": text}), (trace,)
            )
            scores = self._rewards[label].score([episode])
            if not (isinstance(scores, list) and scores and isinstance(scores[0], Failure)):
                return
            reasons.add(scores[0].reason)
        if len(reasons) == 1:
            raise InputError(
                f"Reward '{label}' failed on every made-up answer to {task.row.place}: "
                f"{reasons.pop()}. Fix it, or set rehearse: false if it needs real answers."
            )

    def _score_with(self, label: str, groups: Sequence[Sequence[Episode]]) -> list[Score]:
        episodes = [episode for group in groups for episode in group]
        try:
            returned = self._rewards[label].score(episodes)
        except Exception as error:
            returned = [Failure(describe_exception(error))] * len(episodes)
        if not hasattr(returned, "__len__") or len(returned) != len(episodes):
            raise InputError(
                f"Reward '{label}' must return a list with one score for each of the "
                f"{len(episodes)} completions, but returned {returned!r:.60}."
            )
        return [_as_score(value) for value in returned]

    def _check_failures(self, label: str, scores: list[Score], episodes: list[Episode]) -> None:
        failures = [(s, e) for s, e in zip(scores, episodes, strict=True) if isinstance(s, Failure)]
        if failures:
            failure, episode = failures[0]
            message = (
                f"Reward '{label}' failed on {len(failures)} of {len(episodes)} answers, first on "
                f"{episode.task.row.place}: {failure.reason}."
            )
            if len(failures) > self._max_failure_rate * len(episodes):
                raise InputError(f"{message} Fix it, or have it return None where it cannot judge.")
            self._warn(label, f"{message} Such answers get no score and are not trained on.")

    def _combine(self, episode: Episode, scores: dict[str, Score]) -> Episode:
        failures = {k: score.reason for k, score in scores.items() if isinstance(score, Failure)}
        rewards = {k: None if isinstance(score, Failure) else score for k, score in scores.items()}
        given = [self._weights[k] * score for k, score in rewards.items() if score is not None]
        total = math.fsum(given) if given and not failures else None
        return replace(episode, rewards=rewards, failures=failures, reward=total)


def _as_score(value: Any) -> Score:
    if value is None or isinstance(value, Failure):
        return value
    try:
        number = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not math.isfinite(number):
        return Failure(f"it returned {value!r:.60}, which is not a finite number or None")
    return number


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error
