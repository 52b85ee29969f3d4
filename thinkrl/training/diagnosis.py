"""Saying, once and in plain words, why a run is learning nothing."""

from collections import Counter
from collections.abc import Callable, Mapping

from thinkrl.utils.logging import WarnOnce

Metrics = Mapping[str, float]

_STEPS_IN_A_ROW = 3
_SYMPTOMS: dict[str, Callable[[Metrics], bool]] = {
    "Nearly all answers are cut off. Raise rollout.max_new_tokens, or set rollout.stop if the "
    "model never ends its turn.": lambda metrics: metrics["rollout/truncated"] >= 0.9,
    "No answer is getting a score, so nothing is trained. Check that your reward returns a "
    "number, and not None.": lambda metrics: metrics["reward/unscored"] == 1,
    "Every answer is getting the same reward, so there is nothing to learn from. Read "
    "samples.jsonl: the task is too hard or too easy, or the reward misreads the answers.": (
        lambda metrics: metrics["reward/std"] == 0
    ),
}


class Diagnosis:
    """Watches the metrics of rollouts for symptoms that last several steps."""

    def __init__(self) -> None:
        self._streaks: Counter[str] = Counter()
        self._warn = WarnOnce()

    def observe(self, metrics: Metrics) -> None:
        """Take in one step's metrics."""
        for advice, is_present in _SYMPTOMS.items():
            self._streaks[advice] = self._streaks[advice] + 1 if is_present(metrics) else 0
            if self._streaks[advice] >= _STEPS_IN_A_ROW:
                self._warn(advice, advice)
