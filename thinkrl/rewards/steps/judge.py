"""The `judge` step scorer: a language model's rating of each step."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from thinkrl.data.records import Task
from thinkrl.rewards.base import Failure
from thinkrl.rewards.judging.base import Case, dismiss, read_column, simplify
from thinkrl.rewards.judging.prompts import ask_for_rating
from thinkrl.rewards.judging.reward import JudgeRewardConfig, rate
from thinkrl.rewards.steps.base import Solution
from thinkrl.rewards.steps.prefixes import PrefixScorer

_CRITERIA = "whether it is correct, and brings the solution closer"


class JudgeStepScorer(PrefixScorer):
    """A language model's rating of a step, given those before it: 1 to 10, scaled to 0 to 1.

    Args:
        **options: The keys of `JudgeRewardConfig`. Its `criteria` apply to the one step.
    """

    def __init__(self, **options: Any) -> None:
        self._config = JudgeRewardConfig.parse({"criteria": _CRITERIA, **options})
        self._judge = self._config.open()
        # A model in this process is switched to tree attention for the length of a pass.
        self._lock = threading.Lock() if self._config.url is None else nullcontext()

    def check(self, task: Task) -> None:
        """Check that the row has its reference."""
        read_column(task.row.columns, self._config.reference_column)

    def rate_newest(self, prefixes: Sequence[Solution]) -> Sequence[float | Failure]:
        questions = [self._question(prefix) for prefix in prefixes]
        with self._lock:
            return rate(self._judge, questions)

    def close(self) -> None:
        """Close the judge, and log what it used."""
        dismiss(self._judge, "judge of steps")

    def _question(self, prefix: Solution) -> str:
        columns = prefix.task.row.columns
        answer = "\n".join(f"[{n}] {step.strip()}" for n, step in enumerate(prefix.steps, 1))
        reference = read_column(columns, self._config.reference_column)
        standard = (
            f"its step [{len(prefix.steps)}] alone, given the steps before it. More steps may "
            f"follow. Of that step, consider {self._config.criteria}"
        )
        return ask_for_rating(Case(simplify(columns["prompt"]), answer, reference), standard)
