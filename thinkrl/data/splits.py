"""Opening a run's training and held-out rows, and checking them before any model loads."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar

from thinkrl.data.config import BUILTIN_PREFIX, DataConfig, DataSource
from thinkrl.data.loader import RowLoader
from thinkrl.data.readers import read_rows
from thinkrl.data.records import Row
from thinkrl.data.rendering import DroppedRowError, Renderer
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger
from thinkrl.utils.seeding import derive_seed

T = TypeVar("T")

_HOLD_OUT_ONE_IN = 10


@dataclass(frozen=True)
class Splits(Generic[T]):
    """The endless training stream, and the held-out items (none if evaluation is off)."""

    train: RowLoader[T]
    eval: list[T]


def open_splits(
    config: DataConfig,
    renderer: Renderer[T],
    seed: int,
    check: Callable[[T], None] = lambda item: None,
) -> Splits[T]:
    """Read and check the data.

    Every row is checked now. When streaming, only the first rows are, and the rest as they come.

    Args:
        config: The `data` section.
        renderer: Turns rows into items.
        seed: The run's seed. It orders the training rows, but does not choose the held-out ones.
        check: Raises an `InputError` for an item that the run could not use.
    """
    rows = read_rows(config.train, "train", streaming=config.streaming)
    num_checked = _HOLD_OUT_ONE_IN * config.eval_rows if config.streaming else None
    train_rows = [row for row, _ in usable_rows(islice(rows, num_checked), renderer, check)]

    held_out: set[str] = set()
    eval_source = _eval_source(config)
    eval_rows: Iterable[Row] = []
    if eval_source is not None:
        eval_rows = read_rows(eval_source, "eval", streaming=config.streaming)
    elif config.eval is not None:
        held_out = _choose_held_out([renderer.identity(row) for row in train_rows], config)
        eval_rows = [row for row in train_rows if renderer.identity(row) in held_out]
        train_rows = [row for row in train_rows if renderer.identity(row) not in held_out]
    eval_items = list(islice(usable_rows(eval_rows, renderer, check), config.eval_rows))

    trained_on = dict.fromkeys(renderer.identity(row) for row in train_rows)
    if num_shared := sum(renderer.identity(row) in trained_on for row, _ in eval_items):
        logger.warning(
            f"{num_shared} of {len(eval_items)} rows of data.eval have a prompt that is also "
            "in data.train, so the held-out figures will flatter the model."
        )
    source = _Stream(config.train, renderer, held_out) if config.streaming else train_rows
    loader = RowLoader(source, renderer, config, seed, fingerprint=derive_seed(*trained_on))
    return Splits(loader, [item for _, item in eval_items])


def held_in_rows(config: DataConfig, renderer: Renderer[Any]) -> list[Row]:
    """Return the rows of `data.train` in order, without any that a run would hold out of it."""
    rows = [row for row, _ in usable_rows(read_rows(config.train, "train"), renderer)]
    if config.eval is None or _eval_source(config) is not None:
        return rows
    held_out = _choose_held_out([renderer.identity(row) for row in rows], config)
    return [row for row in rows if renderer.identity(row) not in held_out]


def _eval_source(config: DataConfig) -> DataSource | None:
    if config.eval is None or config.eval.path != "auto":
        return config.eval
    is_builtin = config.train.path.startswith(BUILTIN_PREFIX)
    return DataSource(path=config.train.path, options=config.train.options) if is_builtin else None


def usable_rows(
    rows: Iterable[Row], renderer: Renderer[T], check: Callable[[T], None] = lambda item: None
) -> Iterator[tuple[Row, T]]:
    """Yield each row with its item, and report the rows that the renderer drops."""
    first_dropped, num_dropped, num_kept = "", 0, 0
    try:
        for row in rows:
            try:
                item = renderer(row)
            except DroppedRowError as error:
                first_dropped, num_dropped = first_dropped or str(error), num_dropped + 1
                continue
            check(item)
            num_kept += 1
            yield row, item
    finally:
        if num_dropped and num_kept:
            logger.warning(f"Dropped {num_dropped} rows. The first is {first_dropped}")
    if num_dropped and not num_kept:
        raise InputError(f"All {num_dropped} rows were dropped. The first is {first_dropped}")


def _choose_held_out(identities: list[str], config: DataConfig) -> set[str]:
    """Choose whole prompts, so that no held-out row shares its prompt with a training row."""
    counts = Counter(identities)
    wanted = min(config.eval_rows, len(identities) // _HOLD_OUT_ONE_IN)
    chosen: set[str] = set()
    num_rows = 0
    for identity in sorted(counts, key=derive_seed)[:-1]:
        if num_rows >= wanted:
            break
        chosen.add(identity)
        num_rows += counts[identity]
    if chosen:
        logger.info(f"Holding out {num_rows} rows of data.train; set data.eval to choose your own.")
    else:
        logger.warning("data.train is too small to hold rows out. Set data.eval to evaluate.")
    return chosen


@dataclass(frozen=True)
class _Stream:
    """The training rows, read afresh for each epoch."""

    source: DataSource
    renderer: Renderer[Any]
    held_out: set[str]

    def __iter__(self) -> Iterator[Row]:
        for row in read_rows(self.source, "train", streaming=True):
            if not self.held_out or self.renderer.identity(row) not in self.held_out:
                yield row
