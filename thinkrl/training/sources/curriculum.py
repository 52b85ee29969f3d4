"""Passing over the prompts that the policy always solves."""

from collections.abc import Mapping, Sequence

import numpy as np

from thinkrl.data.config import CurriculumConfig
from thinkrl.data.records import Episode, Task, row_id
from thinkrl.utils.seeding import derive_seed

MAX_SKIPS_PER_PROMPT = 100
"""A step takes solved prompts after this many times its own, as there may be no others left."""
_ROUNDING = 1e-6


class Curriculum:
    """Counts, for each prompt, the visits in a row on which every completion was right.

    Args:
        config: `data.curriculum`.
        weights: Those of the rewards, by label.
    """

    def __init__(self, config: CurriculumConfig, weights: Mapping[str, float]) -> None:
        self._config, self._weights = config, weights
        self._streaks: dict[str, int] = {}

    @property
    def num_solved(self) -> int:
        """The prompts that are being passed over."""
        return sum(streak >= self._config.solved_after for streak in self._streaks.values())

    def passes_over(self, task: Task, seed: int, place: int) -> bool:
        """Whether to leave a task out this time. Its step's seed and its place decide a retry."""
        if self._streaks.get(row_id(task.row), 0) < self._config.solved_after:
            return False
        return np.random.default_rng(derive_seed(seed, place)).random() >= self._config.retry

    def add(self, groups: Sequence[Sequence[Episode]]) -> None:
        """Take in scored groups."""
        for group in groups:
            streak = self._streaks.pop(key := row_id(group[0].task.row), 0)
            if self._is_solved(group):
                self._streaks[key] = streak + 1

    def state_dict(self) -> list[tuple[str, int]]:
        """Return a copy of the counts."""
        return list(self._streaks.items())

    def load_state_dict(self, state: Sequence[tuple[str, int]]) -> None:
        """Restore what `state_dict` returned."""
        self._streaks = dict(state)

    def _is_solved(self, group: Sequence[Episode]) -> bool:
        if None in (rewards := [episode.reward for episode in group]):
            return False
        if (least := self._config.solved_reward) is not None:
            return all((reward or 0) >= least - _ROUNDING for reward in rewards)
        scores = (item for episode in group for item in episode.rewards.items())
        wanted = (
            score for label, score in scores if score is not None and self._weights[label] > 0
        )
        # On a wider scale 1 may be a poor score, and then the group still has something to teach.
        return len(set(rewards)) == 1 and all(score >= 1 - _ROUNDING for score in wanted)
