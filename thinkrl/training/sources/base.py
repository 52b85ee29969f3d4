"""What the trainer asks of a source of batches."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from thinkrl.data.batch import Batch
from thinkrl.data.records import Episode
from thinkrl.data.splits import Splits
from thinkrl.engine.ranks import Ranks


@dataclass(frozen=True)
class StepLog:
    """What a source saw: its metrics, and any groups of episodes to log as samples."""

    metrics: dict[str, float]
    groups: Sequence[Sequence[Episode]] = ()


class BatchSource(ABC):
    """Gives the trainer a batch for each step, and measures the policy on held-out data.

    Attributes:
        splits: The rows.
    """

    def __init__(self, splits: Splits[Any], ranks: Ranks) -> None:
        self.splits, self._ranks = splits, ranks

    @abstractmethod
    def next_batch(self, step: int) -> tuple[Batch, StepLog]:
        """Return the batch of `step`, counted from 1."""

    @abstractmethod
    def evaluate(self, step: int) -> StepLog:
        """Measure the policy after `step` steps. Without held-out data there are no metrics."""

    def epochs(self) -> dict[str, float]:
        """Return the `epoch` that has been trained up to, and that of each source of a mix."""
        return self.splits.train.epochs_at(self.splits.train.state_dict())

    def settle(self) -> None:  # noqa: B027
        """Wait for any work in the background, so that a checkpoint can hold its results."""

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data, for a `Snapshot`. It is cheap, and stays as it is."""
        return {"loader": self.splits.train.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.splits.train.load_state_dict(state["loader"])

    def _take(self, count: int) -> list[Any]:
        """Return the next rows. A stream may break on one rank alone, and all must then stop."""
        items: list[Any] = []
        self._ranks.all_gather(
            lambda: items.extend(self.splits.train.take(count)), "reading the data"
        )
        return items
