"""`thinkrl.train`: from a config to a finished run."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from datetime import date
from functools import partial
from typing import Any

from thinkrl.config.run_layout import METRICS
from thinkrl.data.chat.supplied import supplied_template
from thinkrl.data.chat.template import fixed_date
from thinkrl.data.split_record import read_split
from thinkrl.data.splits import open_splits
from thinkrl.models.compatibility import open_paired
from thinkrl.models.loading.source import ModelSource
from thinkrl.training.building import build
from thinkrl.training.callbacks.base import Callback, RunState
from thinkrl.training.callbacks.calling import CallbackList
from thinkrl.training.compatibility import asked_by_run
from thinkrl.training.epochs import with_steps
from thinkrl.training.fingerprints.inputs import (
    WEIGHTS,
    Fingerprints,
    check_weights,
    evaluation_fingerprint,
    model_fingerprints,
    name_changes,
    run_fingerprints,
)
from thinkrl.training.job import Job
from thinkrl.training.progress import ProgressTracker
from thinkrl.training.result import TrainResult
from thinkrl.training.run_split import resumed_split
from thinkrl.training.saving.resuming import with_earlier_defaults, with_saved_adapter
from thinkrl.training.saving.run_folder import RunFolder
from thinkrl.training.saving.shutdown import WriteReport, save_outputs, shutting_down
from thinkrl.training.schema import Config
from thinkrl.training.trackers import Tracker, find_tracker, open_tracker
from thinkrl.training.trainer import Trainer
from thinkrl.utils.allocator import bound_kernel_caches, keeping_freed_memory, release_freed_memory
from thinkrl.utils.errors import refuse_hidden
from thinkrl.utils.files import WriteError
from thinkrl.utils.imports import PYTHON_PREFIX, pass_again
from thinkrl.utils.logging import logger
from thinkrl.utils.stopping import catching_signals

Diagnose = Callable[[Mapping[str, Any], Iterable[Mapping[str, float]]], Tracker]
"""Takes a run's config and its metrics so far, and returns what warns of its symptoms."""


def run_training(
    config: Config, diagnose: Diagnose, write_report: WriteReport, *, resume: bool, progress: bool
) -> TrainResult:
    """Do the work of `thinkrl.train`, which passes in the diagnostics."""
    config = _checked(config, resume)
    callbacks = [
        (entry.import_path.removeprefix(PYTHON_PREFIX), entry.build()) for entry in config.callbacks
    ]
    job = Job.join(config)
    with job.leaving_cleanly(), ExitStack() as cleanup:
        config = _with_length(_with_shared_inputs(config, job), resume, cleanup)
        config = _with_fixed_date(config, job, cleanup)
        run = cleanup.enter_context(RunFolder.claim(config, job.ranks, resume=resume))
        trainer, save_model = _set_up(config, job, run, callbacks, cleanup, resume)
        with catching_signals(), shutting_down(run, write_report), ExitStack() as open_trackers:
            trackers = _open_trackers(run, config, diagnose, trainer.step, progress, open_trackers)
            try:
                trainer.fit(trackers)
            except WriteError:
                # The model is a third of a checkpoint, so it may still fit.
                if trainer.step == trainer.last_step:
                    with suppress(WriteError):
                        save_model()
                        logger.warning(f"The model was saved all the same, in {run.model_dir}.")
                raise
            release_freed_memory()
            save_model()
            trainer.finish(trackers)
        if (best := run.checkpoints.best) and best.step != trainer.step:
            path = run.checkpoints.path_of(best.step)
            logger.info(f"The best {best.metric}, {best.value:.3f}, was that of {path}.")
        return job.ranks.on_main(partial(TrainResult.read, run), "reading the logs")


def _checked(config: Config, resume: bool) -> Config:
    """Refuse a config that cannot run here, and give a resumed one the run's earlier defaults."""
    refuse_hidden(config.model_dump())
    named = {"rewards": config.rewards, "callbacks": config.callbacks}
    if missing := [
        f"{key}.{number} ({entry.name.removeprefix(PYTHON_PREFIX)})"
        for key, entries in named.items()
        for number, entry in enumerate(entries)
        if isinstance(entry.name, str) and entry.name.startswith(PYTHON_PREFIX)
    ]:
        raise pass_again(f"{'Each of ' if missing[1:] else ''}{', '.join(missing)}")
    if resume:
        config = with_earlier_defaults(config)
        config = with_saved_adapter(config, config.train.output_dir.expanduser())
    for entry in config.train.trackers:
        find_tracker(entry)
    return config


def _with_shared_inputs(config: Config, job: Job) -> Config:
    """Objects may differ between ranks, as a new adapter's random weights do. The first's count."""
    own = {key: getattr(config, key) for key in ("model", "teacher", "data")}
    return config.model_copy(update=job.ranks.on_main(lambda: own, "agreeing on the inputs"))


def _with_length(config: Config, resume: bool, cleanup: ExitStack) -> Config:
    if config.train.epochs is not None:
        record = read_split(config.train.output_dir.expanduser()) if resume else None
        config = cleanup.enter_context(with_steps(config, record))
        config = with_earlier_defaults(config) if resume else config
    train = config.train
    patience = train.early_stopping and train.early_stopping.patience
    if patience and train.eval_every and patience * train.eval_every >= train.steps:
        logger.warning(
            f"train.early_stopping cannot end this run early: it waits for {patience} evaluations, "
            f"{train.eval_every} steps apart, in {train.steps} steps. Lower train.eval_every."
        )
    return config


def _with_fixed_date(config: Config, job: Job, cleanup: ExitStack) -> Config:
    """Have chat templates see one date on all ranks, for the whole run."""
    day = config.data.template_date or job.ranks.on_main(date.today, "reading the date")
    cleanup.enter_context(fixed_date(day))
    return config.model_copy(update={"data": config.data.model_copy(update={"template_date": day})})


def _set_up(
    config: Config,
    job: Job,
    run: RunFolder,
    callbacks: Sequence[tuple[str, Callback]],
    cleanup: ExitStack,
    resume: bool,
) -> tuple[Trainer, Callable[[], None]]:
    """Return a trainer at the step to start from, and the function that saves its final model."""
    model = open_paired(config.model, asked_by_run(config, job.strategy))
    if model.device.type == "cpu":
        bound_kernel_caches()
        cleanup.enter_context(keeping_freed_memory())
    if resume:
        _check_model(run, model)
    split = resumed_split(run.path, model) if resume else None
    algorithm, source = build(config, model, job, cleanup, partial(open_splits, record=split))
    # A hub model may only now have been downloaded.
    inputs = _check_model(run, model)
    others = partial(run_fingerprints, config, model, source.splits)
    inputs |= job.ranks.on_main(others, "hashing the inputs")
    evaluation = evaluation_fingerprint(run.settings, inputs)
    trained = getattr(algorithm.policy, "model", algorithm.policy)
    state = RunState(
        copy.deepcopy(run.settings), run.path, trained, model.tokenizer, job.ranks.is_main
    )
    watching = CallbackList(callbacks, state, job.ranks)
    trainer = Trainer(algorithm, source, run, config.train, evaluation, watching)
    if resume:
        job.ranks.on_main(partial(name_changes, run.path, inputs), "comparing the inputs")
        trainer.restore()
    template, system = supplied_template(model.tokenizer), source.splits.system_message
    run.write_records(source.splits.record, inputs, template, system)
    base = inputs[WEIGHTS].get("base")
    return trainer, lambda: save_outputs(algorithm, run, config, model, base, trainer.step)


def _check_model(run: RunFolder, model: ModelSource) -> Fingerprints:
    def check() -> Fingerprints:
        fingerprints = model_fingerprints(model)
        check_weights(run.path, model, fingerprints)
        return fingerprints

    return run.ranks.on_main(check, "hashing the model")


def _open_trackers(
    run: RunFolder,
    config: Config,
    diagnose: Diagnose,
    step: int,
    progress: bool,
    cleanup: ExitStack,
) -> list[Tracker]:
    if not run.ranks.is_main:
        return []
    trackers: list[Tracker] = [diagnose(run.settings, run.read(METRICS))]
    for entry in config.train.trackers:
        own = open_tracker(entry, output_dir=run.path, config=run.settings, first_step=step)
        trackers.append(cleanup.enter_context(closing(own)) if hasattr(own, "close") else own)
    if progress:
        trackers.append(cleanup.enter_context(closing(ProgressTracker(step, config.train.steps))))
    return trackers
