"""Opening a run's training and held-out rows, and checking them before any model loads."""

import hashlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from thinkrl.data.config import DataConfig, DataSource
from thinkrl.data.loader import RowLoader, epoch_order
from thinkrl.data.mixing import MixedLoader
from thinkrl.data.readers.sources import read_rows
from thinkrl.data.records import Row
from thinkrl.data.rendering import DroppedRowError, Renderer
from thinkrl.data.split_record import SplitRecord, row_digest
from thinkrl.data.survey import Survey
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger
from thinkrl.utils.seeding import derive_seed

T = TypeVar("T")

_ROWS_FOR_THE_SYSTEM_MESSAGE = 1024
_HOLD_OUT_ONE_IN = 10
_LONGEST_ONE_IN = 20


@dataclass(frozen=True)
class Splits(Generic[T]):
    """A run's data.

    Attributes:
        train: The endless training stream.
        eval: The held-out items. There are none if evaluation is off.
        eval_rows: The row of each, as it was read.
        record: What a later call needs to hold the same rows out.
        system_message: One that the training rows bring along, and share.
    """

    train: RowLoader[T] | MixedLoader[T]
    eval: list[T]
    eval_rows: list[Row]
    record: SplitRecord
    system_message: str | None = None


def open_splits(
    config: DataConfig,
    renderer: Renderer[T],
    seed: int,
    check: Callable[[T], None] = lambda item: None,
    record: SplitRecord | None = None,
    train_check: Callable[[T], None] = lambda item: None,
) -> Splits[T]:
    """Read and check the data.

    Every row is read, and its prompt is found. Tokenising costs many times more, so beyond
    `data.check_rows` only some rows are rendered now, and the rest as they come. When streaming,
    only the first rows are read.

    Args:
        config: The `data` section.
        renderer: Turns rows into items.
        seed: The run's seed. It orders the training rows, but does not choose the held-out ones.
        check: Raises an `InputError` for an item that the run could not use.
        record: An earlier split to keep, whatever the config would hold out now.
        train_check: The same as `check`, for what only training rows need.
    """

    def check_for_training(item: T) -> None:
        check(item)
        train_check(item)

    rows_read = record.rows_read if record else None
    surveyed = [
        _survey(config, source, renderer, check_for_training, rows_read)
        for source in config.train_sources
    ]
    held_out, record = _split([survey for survey, _ in surveyed], config, renderer, record)
    loaders, all_keys, systems = {}, [], set()
    for source, (survey, is_checked) in zip(config.train_sources, surveyed, strict=True):
        kept = np.flatnonzero(~np.isin(survey.keys, list(record.held_out_keys)))
        if not len(kept) and not config.streaming:
            raise InputError(
                f"The run has held out every row left in {_key_of(source)}. Restore it."
            )
        own_seed = derive_seed(seed, source.name) if source.name else seed
        if config.check_rows is not None and not is_checked:
            first = kept[epoch_order(len(kept), config, own_seed, 0)[: config.check_rows]]
            _check_some(survey, first, source, renderer, check_for_training)
        spread = survey.rows[kept[:: len(kept) // _ROWS_FOR_THE_SYSTEM_MESSAGE + 1]]
        systems |= {renderer.system_message(row) for row in spread}
        all_keys.append(keys := survey.keys[kept])
        fingerprint = derive_seed(hashlib.blake2b(keys.tobytes()).hexdigest())
        stream = _Stream(source, renderer, record.held_out_keys)
        rows = stream if config.streaming else survey.rows[kept]
        loaders[source.name or ""] = RowLoader(rows, renderer, config, own_seed, fingerprint)

    train_keys = np.concatenate(all_keys)
    eval_items = eval_sets(config, held_out if config.is_eval_auto else (), renderer, check)
    eval_keys = np.array([prompt_key(row, renderer) for row, _ in eval_items], dtype=np.int64)
    if num_shared := int(np.isin(eval_keys, train_keys).sum()):
        logger.warning(
            f"{num_shared} of {len(eval_items)} rows of data.eval have a prompt that is also "
            "in data.train, so the held-out figures overrate the model."
        )
    record = replace(record, train_keys=np.union1d(record.train_keys, train_keys))
    items, eval_rows = [item for _, item in eval_items], [row for row, _ in eval_items]
    shared = systems.pop() if len(systems) == 1 and config.system_prompt not in systems else None
    return Splits(_mixed(loaders, config), items, eval_rows, record, shared)


def eval_sets(
    config: DataConfig, held_out: Iterable[Row], renderer: Renderer[T], check: Callable[[T], None]
) -> list[tuple[Row, T]]:
    """Return the first `eval_rows` usable rows of each held-out set, with their items."""
    sets: list[Iterable[Row]] = [[*own] for _, own in groupby(held_out, lambda row: row.source)]
    sets += [read_rows(own, "eval", streaming=config.streaming) for own in config.eval_sources]
    usable = (islice(usable_rows(rows, renderer, check), config.eval_rows) for rows in sets)
    return list(chain.from_iterable(usable))


def _mixed(loaders: dict[str, RowLoader[T]], config: DataConfig) -> RowLoader[T] | MixedLoader[T]:
    if not isinstance(config.train, tuple):
        return loaders[""]
    is_weighted = any(source.weight for source in config.train)
    weights = {
        name: (source.weight if is_weighted else loader.num_rows) or 1
        for source, (name, loader) in zip(config.train, loaders.items(), strict=True)
    }
    return MixedLoader(loaders, weights)


def _check_some(
    survey: Survey,
    first: NDArray[np.int64],
    source: DataSource,
    renderer: Renderer[T],
    check: Callable[[T], None],
) -> None:
    chosen = survey.unusual(len(first) // _LONGEST_ONE_IN + 1).union(first.tolist())
    deque(usable_rows(survey.rows[np.array(sorted(chosen))], renderer, check), maxlen=0)
    logger.info(
        f"Read {len(survey.rows):,} rows of {_key_of(source)}, and checked {len(chosen):,} in "
        "full: the first to be used, the longest and the unusual. data.check_rows=null checks all."
    )


def _key_of(source: DataSource) -> str:
    return f"the source {source.name}" if source.name else "data.train"


def held_in_rows(
    config: DataConfig, renderer: Renderer[Any], record: SplitRecord | None = None
) -> list[Row]:
    """Return the rows of `data.train` in order, without any that a run holds out of it."""

    def surveys(settings: DataConfig) -> list[Survey]:
        return [_survey(settings, source, renderer)[0] for source in config.train_sources]

    whole = surveys(config.model_copy(update={"streaming": False}))
    # A stream is split by its first rows.
    _, record = _split(surveys(config) if config.streaming else whole, config, renderer, record)
    held_out = list(record.held_out_keys)
    return [row for survey in whole for row in survey.rows[~np.isin(survey.keys, held_out)]]


def recorded_held_out(
    config: DataConfig, renderer: Renderer[Any], record: SplitRecord
) -> list[Row]:
    """Return the rows of `data.train` that a record holds out, even if edited, in order."""
    sources = (read_rows(own, "train", streaming=config.streaming) for own in config.train_sources)
    rows = chain.from_iterable(islice(source, record.rows_read) for source in sources)
    missing = Counter(record.held_out_rows)
    unchanged, found = [], []
    for row in rows if missing else ():
        if missing[digest := row_digest(row)] > 0:
            missing[digest] -= 1
            unchanged.append(row)
            found.append(row)
            if missing.total() == 0:
                return unchanged
        elif prompt_key(row, renderer) in record.held_out_keys:
            found.append(row)
    if 0 < len(found) < len(record.held_out_rows):
        logger.warning(
            f"Only {len(found)} of the {len(record.held_out_rows)} rows that the run held out are "
            "still in data.train."
        )
    return found


def prompt_key(row: Row, renderer: Renderer[Any]) -> int | None:
    """Return the hash of a row's prompt, which keeps the splits apart, or None if it has none."""
    try:
        return derive_seed(renderer.identity(row))
    except InputError:
        # When its turn comes, rendering will report it, or drop and count it.
        return None


def usable_rows(
    rows: Iterable[Row], render: Callable[[Row], T], check: Callable[[T], None] = lambda item: None
) -> Iterator[tuple[Row, T]]:
    """Yield each row with its item, and report the rows that `render` drops."""
    num_kept, num_dropped, first = 0, 0, ""
    try:
        for row in rows:
            try:
                item = render(row)
            except DroppedRowError as error:
                num_dropped, first = num_dropped + 1, first or str(error)
                continue
            check(item)
            num_kept += 1
            yield row, item
    finally:
        if num_dropped and num_kept:
            logger.warning(f"Dropped {num_dropped} rows. The first is {first}")
    if num_dropped and not num_kept:
        raise InputError(f"All {num_dropped} rows were dropped. The first is {first}")


def _survey(
    config: DataConfig,
    source: DataSource,
    renderer: Renderer[T],
    check: Callable[[T], None] = lambda item: None,
    rows_read: int | None = None,
) -> tuple[Survey, bool]:
    """Read the training rows. If they are few enough, also check them all, and say so."""

    def identify(row: Row) -> str:
        try:
            return renderer.identity(row)
        except InputError:
            renderer(row)  # Only rendering tells a fault from a row to drop.
            raise

    rows = read_rows(source, "train", streaming=config.streaming)
    if config.streaming:
        rows = islice(rows, rows_read or _HOLD_OUT_ONE_IN * config.eval_rows)
    elif config.check_rows is not None:
        start = deque(islice(rows, config.check_rows + 1))
        # They are freed as they are packed, for they may hold images.
        rows = chain((start.popleft() for _ in range(len(start))), rows)
        if len(start) > config.check_rows:
            return Survey(usable_rows(rows, identify)), False
    return Survey((row, identify(row)) for row, _ in usable_rows(rows, renderer, check)), True


def _split(
    surveys: Sequence[Survey],
    config: DataConfig,
    renderer: Renderer[Any],
    record: SplitRecord | None,
) -> tuple[list[Row], SplitRecord]:
    """Return the held-out rows, and a record with the keys of all that must not be trained on."""

    def rows_with(keys: frozenset[int]) -> list[Row]:
        return [row for own in surveys for row in own.rows[np.isin(own.keys, list(keys))]]

    if record is None:
        # A prompt that one source holds out is held out of all.
        pairs = zip(surveys, config.train_sources, strict=True)
        chosen = (own.keys[_choose_held_out(own.keys, source, config)] for own, source in pairs)
        rows = rows_with(keys := frozenset(key for own in chosen for key in own.tolist()))
        rows_read = _HOLD_OUT_ONE_IN * config.eval_rows if config.streaming else None
        return rows, SplitRecord(tuple(map(row_digest, rows)), keys, surveys[0].keys[:0], rows_read)
    rows = rows_with(record.held_out_keys)
    # Mostly nothing has changed, and the rows need not be read again.
    if tuple(map(row_digest, rows)) != record.held_out_rows:
        rows = recorded_held_out(config, renderer, record)
    if not rows and any(map(config.is_split, config.train_sources)):
        logger.warning("The run has held no row of data.train out. Set data.eval to evaluate.")
    # A changed template gives the same rows other prompts.
    now = (key for row in rows if (key := prompt_key(row, renderer)) is not None)
    return rows, replace(record, held_out_keys=record.held_out_keys.union(now))


def num_to_hold_out(config: DataConfig, num_rows: int) -> int:
    """Return how many of the rows of `data.train` to evaluate on, if they are split."""
    return min(config.eval_rows, num_rows // _HOLD_OUT_ONE_IN)


def _choose_held_out(
    keys: NDArray[np.int64], source: DataSource, config: DataConfig
) -> NDArray[np.bool_]:
    """Choose whole prompts, so that no held-out row shares its prompt with a training row."""
    if not config.is_split(source):
        return np.zeros(len(keys), dtype=bool)
    wanted = num_to_hold_out(config, len(keys))
    ranked = np.sort(keys)
    is_held_out: NDArray[np.bool_] = np.isin(keys, ranked[:wanted]) & (keys < ranked[-1])
    if num_rows := int(is_held_out.sum()):
        logger.info(
            f"Holding out {num_rows} rows of {_key_of(source)}; set data.eval to choose your own."
        )
    else:
        logger.warning(
            f"{source.name or 'data.train'} is too small to hold rows out, or they all have "
            "one prompt. Set data.eval to evaluate."
        )
    return is_held_out


@dataclass(frozen=True)
class _Stream:
    """The training rows, read afresh for each epoch."""

    source: DataSource
    renderer: Renderer[Any]
    held_out: frozenset[int]

    def __iter__(self) -> Iterator[Row]:
        for row in read_rows(self.source, "train", streaming=True):
            if not self.held_out or prompt_key(row, self.renderer) not in self.held_out:
                yield row
