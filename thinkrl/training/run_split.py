"""A run's split: writing it to the run folder, and reading it back for a resume or a command."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from thinkrl.config.files import read_config
from thinkrl.config.run_layout import CHECKPOINTS, CONFIG, MODEL, SPLIT
from thinkrl.data.config import DataConfig
from thinkrl.data.rendering import Renderer
from thinkrl.data.split_record import SplitRecord, read_split
from thinkrl.data.splits import Splits, open_splits
from thinkrl.models.compatibility import open_paired
from thinkrl.models.loading.source import ModelSource
from thinkrl.training.building import example_renderer, plain_rollout
from thinkrl.training.compatibility import asked_by_run
from thinkrl.training.saving.checkpoint_files import STATE_FILE
from thinkrl.training.saving.run_folder import RunFolder
from thinkrl.training.schema import Config
from thinkrl.utils.errors import InputError, blaming
from thinkrl.utils.files import write_atomically
from thinkrl.utils.logging import logger

T = TypeVar("T")


class RunSplit:
    """Opens a run's rows, and keeps their split the same for as long as the run goes on.

    Args:
        run: The run folder. Its config must still be the stored one.
        model: The run's model.
        resume: Whether the run has begun already.
    """

    def __init__(self, run: RunFolder, model: ModelSource, *, resume: bool) -> None:
        self._run = run
        self._record = read_split(run.path) if resume else None
        if resume and self._record is None:
            splits = _split_again(Config.from_mapping(read_config(run.path / CONFIG)), model)
            self._record = splits.record
            if self._record.held_out_rows and not _matches_checkpoint(splits, run.path):
                logger.warning(
                    f"{run.path} has no {SPLIT}, and data.train has changed since it began, so "
                    "the rows that are held out now may have been trained on."
                )

    def open(
        self,
        config: DataConfig,
        renderer: Renderer[T],
        seed: int,
        check: Callable[[T], None] = lambda item: None,
    ) -> Splits[T]:
        """Call `open_splits`, with the record of a run that has begun."""
        splits = open_splits(config, renderer, seed, check, self._record)
        self._record = splits.record
        return splits

    def write(self) -> None:
        """Store the split of the rows that were opened."""
        if (record := self._record) is not None:
            path = self._run.path / SPLIT
            self._run.write(lambda: write_atomically(path, record.to_json()), SPLIT)


def split_of(run: Path) -> SplitRecord:
    """Return a run's split. Without a stored one, it is worked out from the run's own config.

    Raises:
        InputError: That cannot be done, as the config is missing or the rows have changed.
    """
    if (record := read_split(run)) is not None:
        return record
    with blaming(f"{run} has no {SPLIT}, so its held-out rows must be worked out again"):
        config = Config.from_mapping(read_config(run / CONFIG))
        settings = config.model
        if (run / MODEL).is_dir():
            # It has the same tokenizer, and the model that the run began with may be gone.
            settings = settings.model_copy(update={"name": str(run / MODEL), "from_scratch": None})
        splits = _split_again(config, open_paired(settings, asked_by_run(config, "single")))
        if not _matches_checkpoint(splits, run):
            raise InputError(
                f"{config.data.train.path} has changed since the run. Restore it, or name other "
                "rows with --data."
            )
    return splits.record


def _split_again(config: Config, model: ModelSource) -> Splits[Any]:
    renderer: Renderer[Any]
    if config.is_online:
        renderer = plain_rollout(config, model).renderer
    else:
        renderer = example_renderer(config, model)
    data = config.data
    if data.eval is not None and data.eval.path != "auto":
        # Those rows do not decide the split, and may have been moved.
        data = data.model_copy(update={"eval": None})
    return open_splits(data, renderer, config.train.seed)


def _matches_checkpoint(splits: Splits[Any], run: Path) -> bool:
    """Return whether the training prompts are those of the newest checkpoint, if there is one."""
    for path in sorted((run / CHECKPOINTS).glob(f"step-*/{STATE_FILE}"), reverse=True):
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(path.read_bytes())["state"]["source"]["loader"]
            return bool(saved["fingerprint"] == splits.train.state_dict()["fingerprint"])
    return True
