"""What a diagnosis remembers of a run: how each metric began, and how it has been of late."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

_MIN_STEPS = 3
# Prompts differ more than the completions of one, so a window is sized by its prompts.
_PROMPTS_IN_A_WINDOW = 32
_FOLLOWED = {
    *("kl", "mismatch_gap", "reward/mean", "reward/std", "reward/unscored"),
    *("reward/abstained", "rollout/out_of_turns", "teacher_kl"),
    *("rollout/answer_entropy", "rollout/entropy", "rollout/length", "rollout/truncated"),
}


class Series:
    """One metric's first and latest window. What is unknown is NaN, which passes no comparison.

    Attributes:
        start: The mean of the first window.
        now: The mean of the latest window.
        lasting: The level that each of the last few values has reached, so a spike is ignored.
    """

    def __init__(self, window: int) -> None:
        self._latest: deque[float] = deque(maxlen=window)
        self.start = self.now = self.lasting = self._first_scatter = math.nan

    def add(self, value: float) -> None:
        """Take in the next value."""
        latest = self._latest
        latest.append(value)
        if len(latest) >= _MIN_STEPS:
            self.lasting = min(islice(reversed(latest), _MIN_STEPS))
        if len(latest) == latest.maxlen:
            self.now = sum(latest) / len(latest)
            if math.isnan(self.start):
                self.start, self._first_scatter = self.now, self._scatter()

    @property
    def recent(self) -> float:
        """The mean of the latest window, also if that is not yet full."""
        return sum(self._latest) / len(self._latest) if self._latest else math.nan

    @property
    def scatter(self) -> float:
        """The standard deviation of the values in the first or the latest window: the larger."""
        return max(self._first_scatter, self._scatter())

    def _scatter(self) -> float:
        deviations = (value - self.now for value in self._latest)
        return math.hypot(*deviations) / math.sqrt(max(len(self._latest), 1))


class Evaluation(NamedTuple):
    """A held-out reward with its standard error, and the training reward of that time."""

    step: int
    reward: float
    error: float
    training_reward: float


class Trends:
    """The metrics of a run so far, in bounded memory.

    Attributes:
        step: The latest step.
        line: Its finite metrics.
        window: The steps in a window.
        num_flat_steps: The latest steps in a row in which no reward differed from its baseline.
        num_flat_groups: The groups in them.
        evaluation: The latest step's evaluation, if it had one.
        best_evaluation: The best one before it.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self.prompts_per_step: int = self.setting("rollout.prompts_per_step") or 4
        self.group_size: int = self.setting("rollout.samples_per_prompt") or 8
        self.window = max(_MIN_STEPS, math.ceil(_PROMPTS_IN_A_WINDOW / self.prompts_per_step))
        self.step = 0
        self.line: dict[str, float] = {}
        self.num_flat_steps = self.num_flat_groups = 0
        self.evaluation: Evaluation | None = None
        self.best_evaluation: Evaluation | None = None
        self._series: dict[str, Series] = defaultdict(lambda: Series(self.window))

    def __getitem__(self, name: str) -> Series:
        """Return a followed metric, or a reward's failures as a share of those it applied to."""
        return self._series[name]

    def setting(self, key: str) -> Any:
        """Return the value of a dotted key of the config, or None."""
        value: Any = self._config
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return value

    @property
    def has_rewards(self) -> bool:
        """False for a run that samples completions, and does not score them."""
        return (
            not self.setting("rollout")
            or bool(self.setting("rewards"))
            or "reward/mean" in self.line
        )

    @property
    def is_distilling(self) -> bool:
        """Whether a teacher gives the run a signal at every token, whatever the rewards."""
        return "teacher_kl" in self.line

    @property
    def compares_groups(self) -> bool:
        """Whether the baseline is known to come from the other completions of the same prompt."""
        # A report imports no estimator. For any other, flat means that all rewards are equal.
        return self.setting("algorithm.advantage") in ("group_mean", "leave_one_out", "siblings")

    def add(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """Take in one step. The log's null and the trainer's NaN both mean no value."""
        before, self.step = self.line, step
        self.line = {k: v for k, v in metrics.items() if v is not None and math.isfinite(v)}
        num_groups = int(self.line.get("rollout/groups") or self.prompts_per_step)
        for name, value in self.line.items():
            if name in _FOLLOWED or name.startswith("tools/"):
                self[name].add(value)
            elif name.endswith("/failures"):
                # Older logs do not say how many completions a reward applied to.
                applied = name.removesuffix("failures") + "applied"
                if num_applied := self.line.get(applied, num_groups * self.group_size):
                    self[name].add(value / num_applied)
        if "reward/mean" in self.line:
            is_flat = self._is_flat(before)
            self.num_flat_steps = (self.num_flat_steps + 1) * is_flat
            self.num_flat_groups = (self.num_flat_groups + num_groups) * is_flat
        self._add_evaluation()

    def _is_flat(self, before: Mapping[str, float]) -> bool:
        if self.compares_groups:
            return self.line.get("reward/flat_groups") == 1
        mean = self.line["reward/mean"]
        return not self.line.get("reward/std") and before.get("reward/mean", mean) == mean

    def _add_evaluation(self) -> None:
        last, best = self.evaluation, self.best_evaluation
        if last is not None and (best is None or last.reward > best.reward):
            self.best_evaluation = last
        self.evaluation = None
        if {"eval/reward", "eval/reward_stderr"} <= self.line.keys():
            reward, error = self.line["eval/reward"], self.line["eval/reward_stderr"]
            self.evaluation = Evaluation(self.step, reward, error, self["reward/mean"].now)
