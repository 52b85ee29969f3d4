"""Batches of rows that hold their own answers."""

from collections.abc import Mapping
from typing import Any

from thinkrl.algorithms.base import Algorithm
from thinkrl.data.batch import Batch
from thinkrl.data.records import Example
from thinkrl.data.splits import Splits
from thinkrl.rollouts.metrics import length_accuracy
from thinkrl.training.sources.base import StepLog, take_on_all_ranks


class ExampleSource:
    """A `BatchSource` for rows that hold their own answers.

    Args:
        examples: The rows.
        algorithm: Its loss, and the loss's parts, are what evaluation measures.
        batch_size: Rows per step.
    """

    def __init__(
        self, examples: Splits[Example], algorithm: Algorithm[Any], batch_size: int
    ) -> None:
        self._examples = examples
        self._algorithm = algorithm
        self._batch_size = batch_size

    def next_batch(self, step: int) -> tuple[Batch, StepLog]:
        loader = self._examples.train
        batch = Batch.from_examples(
            take_on_all_ranks(loader, self._batch_size, self._algorithm.engine.ranks)
        )
        return batch, StepLog({"data/dropped": loader.num_dropped})

    def evaluate(self, step: int) -> StepLog:
        if not self._examples.eval:
            return StepLog({})
        metrics = self._algorithm.evaluate(Batch.from_examples(self._examples.eval))
        if self._algorithm.data_kind == "pairs":
            metrics["length_accuracy"] = length_accuracy(self._examples.eval)
        return StepLog({f"eval/{name}": value for name, value in metrics.items()})

    @property
    def splits(self) -> Splits[Example]:
        return self._examples

    def settle(self) -> None:
        """See `BatchSource.settle`. Nothing runs in the background."""

    def state_dict(self) -> dict[str, Any]:
        return {"loader": self._examples.train.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._examples.train.load_state_dict(state["loader"])
