"""Batches of rows that hold their own completions."""

from collections.abc import Sequence
from typing import Any

from thinkrl.algorithms.base import Algorithm
from thinkrl.data.batch import Batch
from thinkrl.data.records import Example
from thinkrl.data.splits import Splits
from thinkrl.rollouts.metrics import items_by_source, length_accuracy
from thinkrl.training.sources.base import BatchSource, StepLog


class ExampleSource(BatchSource):
    """Takes `batch_size` rows a step. Evaluation measures the algorithm's loss, and its parts."""

    def __init__(
        self, examples: Splits[Example], algorithm: Algorithm[Any], batch_size: int
    ) -> None:
        super().__init__(examples, algorithm.engine.ranks)
        self._algorithm, self._batch_size = algorithm, batch_size

    def next_batch(self, step: int) -> tuple[Batch, StepLog]:
        examples = self._take(self._batch_size)
        metrics = {"data/dropped": self.splits.train.num_dropped, **self.epochs()}
        for name, own in items_by_source(examples).items():
            metrics[f"sources/{name}/share"] = len(own) / len(examples)
        return Batch.from_examples(examples), StepLog(metrics)

    def evaluate(self, step: int) -> StepLog:
        if not (examples := self.splits.eval):
            return StepLog({})
        metrics = self._measure(examples, "eval")
        for name, own in items_by_source(examples).items():
            metrics |= self._measure(own, f"eval/sources/{name}")
        return StepLog(metrics)

    def _measure(self, examples: Sequence[Example], prefix: str) -> dict[str, float]:
        metrics = self._algorithm.evaluate(Batch.from_examples(examples))
        if self._algorithm.data_kind == "pairs":
            metrics["length_accuracy"] = length_accuracy(examples)
        return {f"{prefix}/{name}": value for name, value in metrics.items()}
