"""Saying, once and in plain words, what is wrong with a run. It reads nothing but the metrics."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from thinkrl.diagnostics.symptoms import SYMPTOMS
from thinkrl.diagnostics.trends import Trends
from thinkrl.utils.logging import logger


@dataclass(frozen=True)
class Finding:
    """A symptom that a run has shown.

    Attributes:
        name: Which one, such as `cut_off`.
        step: The step at which it became clear.
        message: What was seen, and the setting to change.
    """

    name: str
    step: int
    message: str


class Diagnosis:
    """A `Tracker` that warns of each symptom when it appears. Its memory does not grow.

    Args:
        config: The run's config, as a plain dict.
        history: The lines of `metrics.jsonl` so far. Their symptoms are found without a warning.

    Attributes:
        findings: Each symptom once, in the order in which they appeared.
    """

    def __init__(
        self, config: Mapping[str, Any], history: Iterable[Mapping[str, float]] = ()
    ) -> None:
        self.findings: list[Finding] = []
        self._trends = Trends(config)
        ignored = self._trends.setting("train.ignore_diagnoses") or ()
        self._unseen = {name: symptom for name, symptom in SYMPTOMS.items() if name not in ignored}
        for line in history:
            self._examine(int(line["step"]), line)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for finding in self._examine(step, metrics):
            logger.warning(f"Step {step}: {finding.message}")

    def close(self) -> None:
        pass

    def _examine(self, step: int, metrics: Mapping[str, float]) -> list[Finding]:
        self._trends.add(step, metrics)
        messages = {name: symptom(self._trends) for name, symptom in self._unseen.items()}
        new = [Finding(name, step, message) for name, message in messages.items() if message]
        for finding in new:
            del self._unseen[finding.name]
        self.findings += new
        return new
