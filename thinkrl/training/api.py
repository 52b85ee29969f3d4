"""`thinkrl.train`: from a config to a finished run."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from os import PathLike
from typing import Any

from thinkrl.algorithms.base import Algorithm
from thinkrl.models.loading import ModelSource
from thinkrl.peft.adapters import QUANTIZED_MARK, adapter_method
from thinkrl.training.building import build
from thinkrl.training.config import Config
from thinkrl.training.config_files import Overrides, load_config
from thinkrl.training.result import TrainResult
from thinkrl.training.run_folder import RunFolder
from thinkrl.training.trackers import TRACKERS, ProgressTracker, Tracker
from thinkrl.training.trainer import Trainer
from thinkrl.utils.errors import InputError
from thinkrl.utils.files import atomic_folder
from thinkrl.utils.imports import require_extra


def train(
    config: str | PathLike[str] | Mapping[str, Any] | Config,
    overrides: Overrides = (),
    *,
    resume: bool = False,
    progress: bool = True,
) -> TrainResult:
    """Train a model as a config describes, and write the run folder.

    Args:
        config: A YAML file, a dict or a config object. Its rewards may be functions.
        overrides: `["train.steps=5"]`, with values read as YAML, or `{"train.steps": 5}`.
        resume: Go on from the newest checkpoint in `train.output_dir`.
        progress: Show a progress bar on standard error.

    Raises:
        InputError: A fault in the config, the data or a reward. Where possible, it is found
            before the model loads.
    """
    config = load_config(config, overrides)
    _check_environment(config)
    with ExitStack() as cleanup:
        run = cleanup.enter_context(RunFolder.claim(config, resume=resume))
        model = ModelSource.open(config.model)
        algorithm, source = build(config, model, cleanup)
        trainer = Trainer(algorithm, source, run, config.train)
        if resume:
            trainer.restore()
        run.write_config()
        trackers: list[Tracker] = [
            cleanup.enter_context(closing(TRACKERS[name](run, trainer.step)))
            for name in config.train.trackers
        ]
        if progress:
            bar = ProgressTracker(trainer.step, config.train.steps)
            trackers.append(cleanup.enter_context(closing(bar)))
        trainer.fit(trackers)
        _save_outputs(config, model, algorithm, run)
        return TrainResult.read(run)


def _check_environment(config: Config) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError(
            "ThinkRL trains in one process, and several would not share their gradients. "
            "Start it without torchrun or accelerate launch."
        )
    for name in config.train.trackers:
        require_extra(name, extra=name)


def _save_outputs(
    config: Config, model: ModelSource, algorithm: Algorithm[Any], run: RunFolder
) -> None:
    for name, output in algorithm.outputs().items():
        with atomic_folder(run.path / name) as folder:
            output.save_pretrained(folder)
            model.tokenizer.save_pretrained(folder)
            if output is algorithm.policy and adapter_method(model, config.peft) == "qlora":
                (folder / QUANTIZED_MARK).touch()
