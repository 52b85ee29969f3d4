"""An endless, seeded stream of rendered rows, whose position is a single number."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from thinkrl.data.config import DataConfig
from thinkrl.data.records import Row
from thinkrl.data.rendering import DroppedRowError
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import WarnOnce
from thinkrl.utils.seeding import derive_seed

T = TypeVar("T")

_MAX_DROPS_IN_A_ROW = 10_000


class RowLoader(Generic[T]):
    """Hands out rendered rows through a `DataLoader`, epoch after epoch.

    The order depends only on the rows and the seed. Workers and prefetching do not change it, so
    the number of rows handed out is all that a checkpoint needs.

    Args:
        rows: One epoch, before any shuffling: a list, or anything that can be iterated again.
        render: Turns a row into an item. It runs in the workers.
        config: The `data` section.
        seed: The run's seed.
        fingerprint: Stands for the rows, so that a resume notices if they have changed.
    """

    def __init__(
        self,
        rows: Iterable[Row],
        render: Callable[[Row], T],
        config: DataConfig,
        seed: int,
        fingerprint: int = 0,
    ) -> None:
        self.rows = rows
        self._fingerprint = fingerprint
        self._stream = _RenderedStream(rows, render, config, seed)
        self._position = 0
        self._items: Iterator[T | InputError] | None = None
        self._warn = WarnOnce()
        self.num_dropped = 0

    @property
    def parts(self) -> Mapping[str, "RowLoader[T]"]:
        """The loader of each source by its name, as in a mix. A source that is alone has none."""
        return {"": self}

    @property
    def num_rows(self) -> int | None:
        """The rows of one epoch, or None for a stream."""
        return len(self.rows) if isinstance(self.rows, Sequence) else None

    def epochs_at(self, state: Mapping[str, Any]) -> dict[str, float]:
        """Return the `epoch` at a `state_dict`, unless the rows are a stream."""
        return {"epoch": state["position"] / self.num_rows} if self.num_rows else {}

    def take(self, count: int) -> list[T]:
        """Return the next `count` items."""
        if self._items is None:
            self._items = self._start()
        items: list[T] = []
        last_kept = self._position
        while len(items) < count:
            item = next(self._items)
            self._position += 1
            if not isinstance(item, InputError):
                items.append(item)
                last_kept = self._position
            elif not isinstance(item, DroppedRowError):
                raise item
            elif self._position - last_kept > _MAX_DROPS_IN_A_ROW:
                raise InputError(f"Every row is being dropped. The last one: {item}")
            else:
                self.num_dropped += 1
                self._warn("dropped", f"Dropping rows (metric data/dropped), first {item}")
        return items

    def state_dict(self) -> dict[str, Any]:
        """Return the position."""
        return {
            "position": self._position,
            "num_dropped": self.num_dropped,
            "fingerprint": self._fingerprint,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position. A stream is read again up to there, without rendering."""
        self.close()
        if state["fingerprint"] != self._fingerprint:
            self._warn(
                "changed",
                "The training prompts are not those of the checkpoint, so their order changes.",
            )
        self._position, self.num_dropped = state["position"], state["num_dropped"]

    def close(self) -> None:
        """Stop the workers."""
        self._items = None

    def _start(self) -> Iterator[T | InputError]:
        self._stream.start = self._position
        config = self._stream.config
        loader = DataLoader(
            self._stream,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=config.num_workers,
            prefetch_factor=config.prefetch if config.num_workers else None,
            # Without a generator of its own, starting would advance torch's global one.
            generator=torch.Generator(),
        )
        return iter(loader)


def _unchanged(item: Any) -> Any:
    return item


@dataclass(eq=False)
class _RenderedStream(IterableDataset[T | InputError]):
    """Worker w of n renders items w, w + n, ...; the `DataLoader` interleaves them in order.

    Errors are yielded, because raising one in a worker would bury its message in a traceback.
    """

    rows: Iterable[Row]
    render: Callable[[Row], T]
    config: DataConfig
    seed: int
    start: int = 0

    def __iter__(self) -> Iterator[T | InputError]:
        worker = get_worker_info()
        offset, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        try:
            for row in self._rows_from(self.start + offset, stride):
                try:
                    yield self.render(row)
                except InputError as error:
                    yield error
        except InputError as error:
            yield error

    def _rows_from(self, start: int, stride: int) -> Iterator[Row]:
        rows, config = self.rows, self.config
        if not isinstance(rows, Sequence):
            epochs = itertools.chain.from_iterable(map(self._streamed_epoch, itertools.count()))
            return itertools.islice(epochs, start, None, stride)
        first, skipped = divmod(start, len(rows))
        orders = (epoch_order(len(rows), config, self.seed, n) for n in itertools.count(first))
        positions = itertools.chain.from_iterable(orders)
        return (rows[int(at)] for at in itertools.islice(positions, skipped, None, stride))

    def _streamed_epoch(self, epoch: int) -> Iterable[Row]:
        if not self.config.shuffle:
            return self.rows
        rng = _generator(self.seed, epoch)
        return _shuffle_through_buffer(self.rows, self.config.shuffle_buffer, rng)


def epoch_order(num_rows: int, config: DataConfig, seed: int, epoch: int) -> NDArray[np.int64]:
    """Return `[N]`, the positions of rows that are held in memory, in the order of their use."""
    return _generator(seed, epoch).permutation(num_rows) if config.shuffle else np.arange(num_rows)


def _generator(seed: int, epoch: int) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, "epoch", epoch))


def _shuffle_through_buffer(
    rows: Iterable[Row], size: int, rng: np.random.Generator
) -> Iterator[Row]:
    remaining = iter(rows)
    buffer = list(itertools.islice(remaining, size))
    for row in remaining:
        slot = int(rng.integers(size))
        yield buffer[slot]
        buffer[slot] = row
    yield from (buffer[slot] for slot in rng.permutation(len(buffer)))
