"""Which rows a command works on. Those that a run held out are found by the run's record."""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from thinkrl.config.runs import is_run, run_of_model, stored_config
from thinkrl.data.config import BUILTIN_PREFIX, DataConfig
from thinkrl.data.readers.sources import read_rows
from thinkrl.data.records import Row
from thinkrl.data.rendering import Renderer
from thinkrl.data.split_record import SplitRecord, read_split
from thinkrl.data.splits import (
    eval_sets,
    held_in_rows,
    open_splits,
    prompt_key,
    recorded_held_out,
    usable_rows,
)
from thinkrl.models.config import ModelConfig
from thinkrl.rollouts.command_config import CommandConfig
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger

T = TypeVar("T")

SplitFinder = Callable[[Path], SplitRecord]
"""Gives a run's split. Only training can work out that of a run which has stored none."""

_NAME_ROWS = "Name the rows with --data."


class _Recorded(NamedTuple):
    run: Path
    record: SplitRecord
    held_out: list[Row]


def evaluation_items(
    config: CommandConfig,
    model: ModelConfig | None,
    renderer: Renderer[T],
    split_of: SplitFinder,
    check: Callable[[T], None] = lambda item: None,
) -> tuple[list[T], int | None]:
    """Return the rendered rows of `data.eval`, and how many of them the model's run trained on.

    That number is None for a model without a run's record.
    """
    data = config.data
    if data.eval is None:
        raise InputError(f"data.eval is null. {_NAME_ROWS}")
    if not data.is_eval_auto:
        chosen = []
        for source in data.eval_sources:
            own = list(usable_rows(read_rows(source, "eval"), renderer, check))
            # Training's default limit would silently cut a benchmark short.
            if "eval_rows" in data.model_fields_set and len(own) > (limit := data.eval_rows):
                logger.warning(f"data.eval_rows keeps the first {limit} of {len(own)} rows.")
                del own[limit:]
            chosen += own
    elif recorded := _recorded(config, model, renderer, split_of):
        chosen = eval_sets(data, _held_out_rows(recorded, data), renderer, check)
        logger.info(f"Taking {len(chosen)} of the rows that {recorded.run} held out.")
    else:
        splits = open_splits(data, renderer, 0, check)
        chosen = list(zip(splits.eval_rows, splits.eval, strict=True))
    if not chosen:
        raise InputError(f"No rows of data.train are held out. {_NAME_ROWS}")
    num_trained = _count_trained((row for row, _ in chosen), model, renderer)
    if num_trained:
        logger.warning(
            f"The model's run had {num_trained} of these {len(chosen)} prompts among its training "
            "rows, so the figures overstate it."
        )
    return [item for _, item in chosen], num_trained


def training_rows(
    config: CommandConfig, model: ModelConfig, renderer: Renderer[Any], split_of: SplitFinder
) -> list[Row]:
    """Return the rows of `data.train`, without those that the run held out or would hold out."""
    recorded = _recorded(config, model, renderer, split_of)
    return held_in_rows(config.data, renderer, recorded.record if recorded else None)


def _recorded(
    config: CommandConfig, model: ModelConfig | None, renderer: Renderer[Any], split_of: SplitFinder
) -> _Recorded | None:
    """Return the split of the config's run, or of the model's if that is one of the same rows."""
    data = config.data
    if all(source.path.startswith(BUILTIN_PREFIX) for source in data.train_sources):
        return None
    run = config.run.expanduser() if config.run else _run_of(model)
    if run is None:
        return None
    if not is_run(run):
        raise InputError(f"run: {run} is not a run folder. Check the path.")
    is_binding = config.run is not None or _trains_on(run, data)
    if (record := split_of(run) if is_binding else read_split(run)) is None:
        return None
    held_out = recorded_held_out(data, renderer, record)
    return _Recorded(run, record, held_out) if is_binding or held_out else None


def _run_of(model: ModelConfig | None) -> Path | None:
    return None if model is None else run_of_model(model.name)


def _trains_on(run: Path, data: DataConfig) -> bool:
    stored = stored_config(run).get("data", {}).get("train")
    if not stored:
        return False

    def places(config: DataConfig) -> list[object]:
        sources = config.train_sources
        return [
            (Path(s.path).expanduser().resolve(), s.subset, s.split or "train") for s in sources
        ]

    return places(DataConfig.parse({"train": stored}, "data")) == places(data)


def _held_out_rows(recorded: _Recorded, data: DataConfig) -> list[Row]:
    run, record, rows = recorded
    if not record.held_out_rows:
        raise InputError(f"{run} held no rows of data.train out of its training. {_NAME_ROWS}")
    if not rows:
        raise InputError(
            f"None of the {len(record.held_out_rows)} rows that {run} held out is in "
            f"{', '.join(source.path for source in data.train_sources)}. Set data.train to the "
            "run's own rows, or name others with --data."
        )
    return rows


def _count_trained(
    rows: Iterable[Row], model: ModelConfig | None, renderer: Renderer[Any]
) -> int | None:
    run = _run_of(model)
    if run is None or (record := read_split(run)) is None:
        return None
    # Under another template or other columns, a training row would not be recognised.
    as_trained = copy.copy(renderer)
    as_trained.config = DataConfig.parse(stored_config(run).get("data", {}), "data")
    both = (renderer, as_trained)
    return sum(any(record.trains_on(prompt_key(row, way)) for way in both) for row in rows)
