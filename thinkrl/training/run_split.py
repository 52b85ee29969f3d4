"""A run's split, for a resume or a command. If none is stored, it is worked out again."""

from pathlib import Path
from typing import Any

from thinkrl.config.files import read_config
from thinkrl.config.run_layout import CONFIG, MODEL, SPLIT
from thinkrl.config.runs import checkpoint_value
from thinkrl.data.rendering import Renderer
from thinkrl.data.split_record import SplitRecord, read_split
from thinkrl.data.splits import Splits, open_splits
from thinkrl.models.compatibility import open_paired
from thinkrl.models.loading.source import ModelSource
from thinkrl.training.building import example_renderer, plain_rollout
from thinkrl.training.compatibility import asked_by_run
from thinkrl.training.saving.checkpoint_files import STATE_FILE
from thinkrl.training.schema import Config
from thinkrl.utils.errors import InputError, blaming
from thinkrl.utils.logging import logger


def resumed_split(run: Path, model: ModelSource) -> SplitRecord:
    """Return the split that a resumed run keeps. Its folder must still hold its earlier config."""
    if (record := read_split(run)) is not None:
        return record
    splits = split_again(Config.from_mapping(read_config(run / CONFIG)), model)
    if splits.record.held_out_rows and not _matches_checkpoint(splits, run):
        logger.warning(
            f"{run} has no {SPLIT}, and data.train has changed since it began, so the rows that "
            "are held out now may have been trained on."
        )
    return splits.record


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
        splits = split_again(config, open_paired(settings, asked_by_run(config, "single")))
        if not _matches_checkpoint(splits, run):
            paths = ", ".join(source.path for source in config.data.train_sources)
            raise InputError(
                f"{paths} has changed since the run. Restore it, or name other rows with --data."
            )
    return splits.record


def split_again(
    config: Config, model: ModelSource, record: SplitRecord | None = None
) -> Splits[Any]:
    """Open a run's training rows as the run does, but without its rewards' checks."""
    renderer: Renderer[Any]
    if config.is_online:
        renderer = plain_rollout(config, model).renderer
    else:
        renderer = example_renderer(config, model)
    data = config.data
    if not data.is_eval_auto:
        # Those rows do not decide the split, and may have been moved.
        data = data.model_copy(update={"eval": None})
    return open_splits(data, renderer, config.train.seed, record=record)


def _matches_checkpoint(splits: Splits[Any], run: Path) -> bool:
    """Return whether the training prompts are those of the newest checkpoint, if there is one."""
    saved = checkpoint_value(run, STATE_FILE, "state", "source", "loader", "fingerprint")
    return saved in (None, splits.train.state_dict()["fingerprint"])
