"""Batches of rows that hold their own completions."""

from typing import Any

from thinkrl.algorithms.base import Algorithm
from thinkrl.data.batch import Batch
from thinkrl.data.records import Example
from thinkrl.data.splits import Splits
from thinkrl.rollouts.metrics import length_accuracy
from thinkrl.training.sources.base import BatchSource, StepLog


class ExampleSource(BatchSource):
    """Takes `batch_size` rows a step. Evaluation measures the algorithm's loss, and its parts."""

    def __init__(
        self, examples: Splits[Example], algorithm: Algorithm[Any], batch_size: int
    ) -> None:
        super().__init__(examples, algorithm.engine.ranks)
        self._algorithm, self._batch_size = algorithm, batch_size

    def next_batch(self, step: int) -> tuple[Batch, StepLog]:
        batch = Batch.from_examples(self._take(self._batch_size))
        return batch, StepLog({"data/dropped": self.splits.train.num_dropped})

    def evaluate(self, step: int) -> StepLog:
        if not (examples := self.splits.eval):
            return StepLog({})
        metrics = self._algorithm.evaluate(Batch.from_examples(examples))
        if self._algorithm.data_kind == "pairs":
            metrics["length_accuracy"] = length_accuracy(examples)
        return StepLog({f"eval/{name}": value for name, value in metrics.items()})
