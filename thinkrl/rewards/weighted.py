"""The weighted sum that the `rewards` section of a config describes."""

import json
import math
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from thinkrl.data.records import Episode, Task
from thinkrl.engine.layout import Meshes
from thinkrl.engine.ranks import ALONE, Ranks
from thinkrl.models.loading.source import ModelSource
from thinkrl.rewards.base import Failure, Reward, Score, Verdict
from thinkrl.rewards.calling import as_number, refusing_exit
from thinkrl.rewards.config import RewardConfig
from thinkrl.rewards.environment import EnvironmentReward, cap_cut_off
from thinkrl.rewards.function import FunctionReward, Noted
from thinkrl.rewards.reward_model import RewardModelReward
from thinkrl.utils.deadlines import USER_ERRORS, DeadlineError, call_within
from thinkrl.utils.errors import InputError, blaming, describe_exception
from thinkrl.utils.logging import WarnOnce

_SUM = "weighted sum"


class _Entry:
    """One reward of the section, whose methods are called within its deadline."""

    def __init__(self, label: str, config: RewardConfig, num_steps: int) -> None:
        self.config, self.name = config, f"Reward '{label}'"
        with blaming(self.name):
            self.reward = config.build(num_steps)
        self.first_task: Task | None = None
        self.is_sharded = False

    def asks(self, episode: Episode) -> bool:
        """An episode whose environment or step scorer failed is not put to any reward."""
        return not episode.failures and self.config.applies_to(episode.task)

    def call(self, method: Callable[[], Any]) -> Any:
        is_function = isinstance(self.reward, FunctionReward)
        deadline = self.config.deadline if is_function else self.config.deadline_of(self.reward)
        return method() if deadline is None else call_within(deadline, method)

    def score(self, groups: Sequence[Sequence[Episode]]) -> list[Score | Noted]:
        everything = [episode for group in groups for episode in group]
        episodes = [episode for episode in everything if self.asks(episode)]
        score = partial(self.reward.score, episodes)
        # A function's calls each have their own deadline. A rank that gave up on a sharded model
        # and went on would leave the others waiting.
        if not (isinstance(self.reward, FunctionReward) or self.is_sharded):
            score = partial(self.call, score)
        try:
            returned = score() if episodes else []
        except USER_ERRORS as error:
            if self.is_sharded:
                raise
            returned = [Failure(describe_exception(error))] * len(episodes)
        if not isinstance(returned, Sized) or len(returned) != len(episodes):
            raise InputError(
                f"{self.name} must return a list with one score for each of the "
                f"{len(episodes)} completions, but returned {returned!r:.60}."
            )
        scores = map(_as_score, returned)
        return [next(scores) if self.asks(episode) else None for episode in everything]

    def state_dict(self) -> Any:
        try:
            return json.loads(json.dumps(self.call(self.reward.state_dict)))
        except USER_ERRORS as error:
            raise InputError(
                f"{self.name}: its state_dict failed with {describe_exception(error)}. "
                "It must return a dict of numbers, text, lists and dicts."
            ) from error


class WeightedRewards:
    """Scores episodes with several rewards, and keeps each one's score beside the sum.

    Args:
        configs: The `rewards` section.
        max_failure_rate: Stop if a reward fails on more than this share of one call's episodes.
        ranks: The processes. Each scores a share of the groups, and gets all the scores.
        num_steps: The length of the run, if there is one.
    """

    def __init__(
        self,
        configs: Sequence[RewardConfig],
        max_failure_rate: float = 0.5,
        ranks: Ranks = ALONE,
        num_steps: int = 0,
    ) -> None:
        self._ranks = ranks
        self._entries: dict[str, _Entry] = {}
        self._num_checked = self._num_without_reward = 0
        self._first_without_reward = ""
        self._max_failure_rate = max_failure_rate
        self._warn = WarnOnce()
        for number, config in enumerate(configs, start=1):
            label = config.label or config.default_label
            if label in self._entries:
                label = f"{label}_{number}"
            self._entries[label] = _Entry(label, config, num_steps)

    @property
    def weights(self) -> dict[str, float]:
        """Each reward's factor in the sum, by label. It is empty for a run without rewards."""
        return {label: entry.config.weight for label, entry in self._entries.items()}

    def check(self, task: Task) -> None:
        """Check that every reward could score this task."""
        self._num_checked += 1
        if not (entries := self._entries_for(task)) and self._entries:
            self._num_without_reward += 1
            self._first_without_reward = self._first_without_reward or task.row.place
        for label, entry in entries.items():
            subject = f"{task.row.place}: reward '{label}' cannot score this row"
            with blaming(subject), refusing_exit("its check"):
                entry.reward.check(task)
            entry.first_task = entry.first_task or task

    def finish_checks(self, *, warn_of_unscored_rows: bool = True) -> None:
        """After `check` has seen every task, check that each reward can score some of them."""
        for entry in self._entries.values():
            if entry.first_task is None:
                raise InputError(f"{entry.name}: no row has {entry.config.only}.")
            if isinstance(entry.reward, FunctionReward):
                entry.reward.check_columns(entry.name)
                if entry.config.rehearse:
                    entry.reward.rehearse(entry.name, entry.first_task)
        if self._num_without_reward and warn_of_unscored_rows:
            self._warn(
                "no reward",
                f"No reward applies to {self._num_without_reward:,} of {self._num_checked:,} rows, "
                f"first {self._first_without_reward}. They are sampled and never trained on. "
                "Correct 'only' in rewards, or remove the rows.",
            )

    def shard_models(self, meshes: Meshes) -> list[ModelSource]:
        """Load the reward models that can be sharded, and return those. Every rank must call it."""
        sharded = []
        for entry in self._entries.values():
            reward = entry.reward
            if isinstance(reward, RewardModelReward) and (
                model := reward.shard(meshes, self._ranks)
            ):
                entry.is_sharded = True
                sharded.append(model)
        return sharded

    def score(self, groups: Sequence[Sequence[Episode]]) -> list[list[Episode]]:
        """Return the groups with their rewards filled in.

        Raises:
            InputError: A reward or the environment failed too often.
        """
        groups = cap_cut_off(groups)
        episodes = [episode for group in groups for episode in group]
        self._check_rollouts(episodes)
        columns = {}
        for label, entry in self._entries.items():
            if entry.is_sharded:
                scores = entry.score(groups)
            else:
                scores = self._ranks.spread(entry.score, groups, "scoring completions")
            # The share is of the completions that it was asked about.
            asked = [(e, s) for e, s in zip(episodes, scores, strict=True) if entry.asks(e)]
            failed = [(e, s.reason) for e, s in asked if isinstance(s, Failure) and not s.is_known]
            fix = "Fix it, or have it return None where it cannot judge."
            self._check_failures(entry.name, failed, len(asked), fix)
            columns[label] = iter(scores)
        scored = [
            [self._combine(e, {label: next(c) for label, c in columns.items()}) for e in group]
            for group in groups
        ]
        self._check_sums(scored)
        return scored

    def applying_to(self, task: Task) -> dict[str, tuple[Reward, float]]:
        """Return each reward that applies to a task, with its weight, by label."""
        return {k: (e.reward, e.config.weight) for k, e in self._entries_for(task).items()}

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of each reward's state on each rank. Every rank must call it."""
        return {"ranks": self._ranks.all_gather(self._own_states, "saving the rewards")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. If there are more ranks now, they share states."""
        own = state["ranks"][self._ranks.index % len(state["ranks"])]
        for label, entry in self._entries.items():
            if own.get(label):
                with refusing_exit(f"{entry.name}: its load_state_dict"):
                    entry.call(partial(entry.reward.load_state_dict, own[label]))

    def close(self) -> None:
        """Close every reward."""
        for label, entry in self._entries.items():
            try:
                entry.call(entry.reward.close)
            except (DeadlineError, SystemExit) as error:
                self._warn(label, f"Closing reward '{label}': {describe_exception(error)}.")

    def _entries_for(self, task: Task) -> dict[str, _Entry]:
        return {k: entry for k, entry in self._entries.items() if entry.config.applies_to(task)}

    def _own_states(self) -> dict[str, Any]:
        return {label: entry.state_dict() for label, entry in self._entries.items()}

    def _check_rollouts(self, episodes: Sequence[Episode]) -> None:
        for part in dict.fromkeys(part for episode in episodes for part in episode.failures):
            failures = [(e, e.failures[part]) for e in episodes if part in e.failures]
            self._check_failures(f"The {part}", failures, len(episodes), "Fix it.")
        is_read = any(isinstance(e.reward, EnvironmentReward) for e in self._entries.values())
        if not is_read and any(episode.environment_reward for episode in episodes):
            self._warn("unread", "The environment's rewards count only with rewards=[environment].")

    def _check_sums(self, groups: Sequence[Sequence[Episode]]) -> None:
        episodes = [episode for group in groups for episode in group]
        failures = [(e, e.failures[_SUM]) for e in episodes if _SUM in e.failures]
        self._check_failures(f"The {_SUM}", failures, len(episodes), "Lower the weights.")
        for group in filter(_is_flat_by_rounding, groups):
            self._warn(
                "rounding",
                f"The rewards of {group[0].task.row.place} differ, but are equal in float32, so "
                "such groups are flat. Shift and scale the reward to a size of about 1.",
            )

    def _check_failures(
        self, subject: str, failures: Sequence[tuple[Episode, str]], total: int, fix: str
    ) -> None:
        if failures:
            episode, reason = failures[0]
            message = (
                f"{subject} failed on {len(failures)} of {total} completions, first on "
                f"{episode.task.row.place}: {reason}."
            )
            if len(failures) > self._max_failure_rate * total:
                raise InputError(f"{message} {fix}")
            self._warn(subject, f"{message} Such completions get no score.")

    def _combine(self, episode: Episode, noted: dict[str, Score | Noted]) -> Episode:
        scores = {k: s.score if isinstance(s, Noted) else s for k, s in noted.items()}
        failures = {k: score.reason for k, score in scores.items() if isinstance(score, Failure)}
        rewards = {label: _value_of(score) for label, score in scores.items()}
        given = [self._entries[k].config.weight * v for k, v in rewards.items() if v is not None]
        total = as_number(math.fsum(given) if all(map(math.isfinite, given)) else math.inf)
        if isinstance(total, Failure):
            failures[_SUM] = total.reason
        notes = {label: score for label, score in noted.items() if isinstance(score, Noted)}
        metrics = {f"{k}/{name}": v for k, n in notes.items() for name, v in n.metrics.items()}
        return replace(
            episode,
            rewards=rewards,
            failures={**episode.failures, **failures},
            outcomes={k: s.outcome for k, s in scores.items() if isinstance(s, Verdict)},
            notes={**episode.notes, **{k: v for n in notes.values() for k, v in n.notes.items()}},
            metrics={**episode.metrics, **metrics},
            reward=_value_of(total) if given and not failures else None,
        )


def _is_flat_by_rounding(group: Sequence[Episode]) -> bool:
    """Rewards of an ordinary size that differ only in their last digits were meant to be equal."""
    rewards = [episode.reward for episode in group if episode.reward is not None]
    if len(set(rewards)) < 2 or len(set(map(np.float32, rewards))) > 1:
        return False
    return max(rewards) - min(rewards) > 1e-3 or np.float32(rewards[0]) == 0


def _value_of(score: Score) -> float | None:
    if isinstance(score, Verdict):
        return score.value
    return None if isinstance(score, Failure) else score


def _as_score(value: Any) -> Any:
    if isinstance(value, Noted):
        score = _as_score(value.score)
        return score if isinstance(score, Failure) else replace(value, score=score)
    if isinstance(value, Verdict):
        score = _as_score(value.value)
        return replace(value, value=score) if isinstance(score, float) else score
    return None if value is None else as_number(value, "a finite number or None")
