"""What the trainer asks of a source of batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from thinkrl.data.batch import Batch
from thinkrl.data.loader import RowLoader
from thinkrl.data.records import Episode
from thinkrl.data.splits import Splits
from thinkrl.engine.ranks import Ranks

Item = TypeVar("Item")


@dataclass(frozen=True)
class StepLog:
    """What a source saw: its metrics, and any groups of episodes to log as samples."""

    metrics: dict[str, float]
    groups: Sequence[Sequence[Episode]] = ()


class BatchSource(Protocol):
    """Gives the trainer a batch for each step, and measures the policy on held-out data."""

    @property
    def splits(self) -> Splits[Any]:
        """The rows."""

    def next_batch(self, step: int) -> tuple[Batch, StepLog]:
        """Return the batch of `step`, counted from 1."""

    def evaluate(self, step: int) -> StepLog:
        """Measure the policy after `step` steps. Without held-out data there are no metrics."""

    def settle(self) -> None:
        """Wait for any work in the background, so that a checkpoint can hold its results."""

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data, for a `Snapshot`. It is cheap, and stays as it is."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""


def take_on_all_ranks(loader: RowLoader[Item], count: int, ranks: Ranks) -> list[Item]:
    """Return the next rows. A stream may break on one rank alone, and all must then stop."""
    items: list[Item] = []
    ranks.on_each(lambda: items.extend(loader.take(count)), "reading the data")
    return items
