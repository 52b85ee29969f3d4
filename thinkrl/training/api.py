"""`thinkrl.train`: from a config to a finished run."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from os import PathLike
from typing import Any

from thinkrl.models.loading import ModelSource
from thinkrl.training.building import build
from thinkrl.training.config import Config
from thinkrl.training.config_files import Overrides, load_config
from thinkrl.training.diagnosis import Diagnosis
from thinkrl.training.distributed.job import Job
from thinkrl.training.outputs import save_output
from thinkrl.training.result import TrainResult
from thinkrl.training.run_folder import METRICS, RunFolder
from thinkrl.training.trackers import TRACKERS, ProgressTracker, Tracker
from thinkrl.training.trainer import Trainer
from thinkrl.utils.imports import require_extra
from thinkrl.utils.logging import logger


def train(
    config: str | PathLike[str] | Mapping[str, Any] | Config,
    overrides: Overrides = (),
    *,
    resume: bool = False,
    progress: bool = True,
) -> TrainResult:
    """Train a model as a config describes, and write the run folder.

    Under `torchrun` or `accelerate launch`, every process calls it, and all get the result.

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
    for name in config.train.trackers:
        require_extra(name, extra=name)
    job = Job.join(config)
    if not job.ranks.is_main:
        logger.setLevel(logging.ERROR)
    with job.leaving_cleanly(), ExitStack() as cleanup:
        run = cleanup.enter_context(RunFolder.claim(config, job.ranks, resume=resume))
        model = ModelSource.open(config.model)
        algorithm, source = build(config, model, job, cleanup)
        trainer = Trainer(algorithm, source, run, config.train)
        if resume:
            trainer.restore()
        run.write_config()
        trackers: list[Tracker] = []
        if job.ranks.is_main:
            trackers.append(Diagnosis(run.settings, list(run.read(METRICS))))
            for name in config.train.trackers:
                trackers.append(cleanup.enter_context(closing(TRACKERS[name](run, trainer.step))))
            if progress:
                bar = ProgressTracker(trainer.step, config.train.steps)
                trackers.append(cleanup.enter_context(closing(bar)))
        trainer.fit(trackers)
        for folder, output in algorithm.outputs().items():
            with algorithm.engine.unsharded(output, to_save=True) as whole:
                save = partial(save_output, whole, run.path / folder, config, model)
                job.ranks.on_main(save, "saving the model")
        return job.ranks.on_main(partial(TrainResult.read, run), "reading the logs")
