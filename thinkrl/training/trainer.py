"""The one training loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from thinkrl.algorithms.base import Algorithm
from thinkrl.config.run_layout import EVAL_SAMPLES, SAMPLES
from thinkrl.config.train import TrainConfig
from thinkrl.engine.ranks import RankError
from thinkrl.training.callbacks.calling import CallbackList
from thinkrl.training.early_stopping import EarlyStopping
from thinkrl.training.profiling import profiling
from thinkrl.training.randomness import seeded
from thinkrl.training.saving.checkpoints import Best
from thinkrl.training.saving.run_folder import RunFolder
from thinkrl.training.sources.base import BatchSource
from thinkrl.training.trackers import Tracker, log_to_all
from thinkrl.utils.errors import InputError, ThinkRLError
from thinkrl.utils.files import WriteError
from thinkrl.utils.logging import logger
from thinkrl.utils.memory import OutOfMemoryError, explaining_memory
from thinkrl.utils.stopping import ExitError, exit_as_error, stoppable
from thinkrl.utils.timing import Stopwatch, labelled


class Trainer:
    """Takes batches from a source, has the algorithm learn from them, and logs and saves the run.

    Every rank runs it, and sees the same batches and metrics.

    Args:
        algorithm: What learns.
        source: Where its batches come from.
        run: The run folder.
        config: The `train` section.
        evaluation: A hash of the held-out rows and rewards. Metrics compare only under one hash.
        callbacks: Users' code that watches.

    Attributes:
        step: The number of steps that are done.
        last_step: The step that the run ends with. It moves up if the run is to end early.
    """

    def __init__(
        self,
        algorithm: Algorithm[Any],
        source: BatchSource,
        run: RunFolder,
        config: TrainConfig,
        evaluation: str,
        callbacks: CallbackList,
    ) -> None:
        self._evaluation = evaluation
        self._algorithm = algorithm
        self._source = source
        self._run = run
        self._config = config
        self._callbacks = callbacks
        self._early_stopping = config.early_stopping and EarlyStopping(config.early_stopping)
        self.step = self._saved_step = 0
        self.last_step = config.steps
        # The metrics of a step that is done, until its evaluation has let it be logged.
        self._unlogged: dict[str, float] | None = {}

    def fit(self, trackers: Sequence[Tracker] = ()) -> None:
        """Train to the last step. A signal or a fault saves the steps that are done."""
        run = self._run
        self._tell("on_start")
        self._record(trackers)
        while (step := self.step + 1) <= self.last_step:
            run.checkpoints.check()
            is_profiled = step in self._config.profile
            with profiling(step, run.path / "profile", run.ranks) if is_profiled else nullcontext():
                self._train_step(step)
                self._record(trackers)
        run.checkpoints.wait()

    def finish(self, trackers: Sequence[Tracker] = ()) -> None:
        """Tell the callbacks that the model is written."""
        self._tell("on_end")
        self._log({}, trackers)

    def _train_step(self, step: int) -> None:
        self._tell("on_step_start")
        self._algorithm.engine.scale_learning_rates(learning_rate_factor(step, self._config))
        clock = Stopwatch()
        with clock("time/step"):
            with self._calling_source("batch") as before:
                batch, seen = self._source.next_batch(step)
            with clock("time/update"), self._updating(step, before):
                metrics = self._algorithm.learn(batch)
        self.step, self._unlogged = step, {**metrics, **seen.metrics, **clock.seconds}
        self._run.log_samples(SAMPLES, step, seen.groups)
        if seen.groups:
            self._tell("on_episodes", seen.groups)
        self._tell("on_step", dict(self._unlogged))

    def _record(self, trackers: Sequence[Tracker]) -> None:
        """Evaluate, log and save the step that was just done, as far as each is due."""
        if (metrics := self._unlogged) is None:
            return
        requests, config = self._callbacks.requests, self._config
        self._end_if_due()
        is_evaluated = self.step == 0 or self._is_due(config.eval_every) or "evaluate" in requests
        metrics = metrics | (self._evaluate() if is_evaluated else {})
        self._end_if_due()
        self._unlogged = None
        self._log(metrics, trackers)
        if self.step and (config.save_every or "save" in requests):
            self._save_if_due(metrics)
        requests -= {"evaluate", "save"}
        if "stop" in requests and self.step < self.last_step:
            # It was asked for on seeing the checkpoint, after the step had been logged.
            self._end_if_due()
            self._log({} if is_evaluated else self._evaluate(), trackers)

    def _end_if_due(self) -> None:
        reason = self._reason_to_end()
        if reason and self.step < self.last_step:
            logger.info(f"The run ends at step {self.step} of {self.last_step}: {reason}.")
            self.last_step = self.step

    def _reason_to_end(self) -> str | None:
        if "stop" in self._callbacks.requests:
            return "a callback has stopped it"
        if self._early_stopping and self._early_stopping.is_due:
            return self._early_stopping.reason()
        # Dynamic sampling and a curriculum take more rows a step than were planned for.
        epochs = self._config.epochs
        return (
            "its epochs are done" if epochs and self._source.epochs()["epoch"] >= epochs else None
        )

    def _evaluate(self) -> dict[str, float]:
        clock = Stopwatch()
        with clock("time/eval"), self._calling_source("evaluation"):
            seen = self._source.evaluate(self.step)
        if not seen.metrics:
            return {}
        self._tell("on_evaluation", dict(seen.metrics), [group[0] for group in seen.groups])
        if self._early_stopping:
            self._early_stopping.add(self.step, seen.metrics | self._callbacks.logged)
        self._run.log_samples(EVAL_SAMPLES, self.step, seen.groups)
        return {**seen.metrics, **clock.seconds}

    def _tell(self, hook: str, *arguments: Any) -> None:
        state = self._callbacks.state
        state.step, state.epoch = self.step, self._source.epochs().get("epoch")
        with self._saving_on_failure(self._source.state_dict):
            self._callbacks.call(hook, *arguments)

    def _log(self, metrics: dict[str, float], trackers: Sequence[Tracker]) -> None:
        if not (metrics := metrics | self._callbacks.take_logged()):
            return
        self._run.log_metrics(self.step, metrics)
        with self._saving_on_failure(self._source.state_dict):
            self._run.write(partial(log_to_all, trackers, self.step, metrics))

    def _save_if_due(self, metrics: dict[str, float]) -> None:
        config, callbacks = self._config, self._callbacks
        is_best = (
            config.save_every
            and config.keep_best
            and self._run.checkpoints.rate(self.step, metrics)
        )
        if is_best or self._is_due(config.save_every) or "save" in callbacks.requests:
            with self._calling_source("settling"):
                self._source.settle()
            is_watched = callbacks.watches_saves
            self._save(self._source.state_dict(), wait=is_watched or self.step == self.last_step)
            if is_watched:
                self._run.checkpoints.check()
                self._tell("on_save", self._run.checkpoints.path_of(self.step))

    def restore(self) -> None:
        """Go back to the newest checkpoint, or to the start if there is none."""
        state = self._run.checkpoints.load_latest()
        if state is None:
            self._run.start_again(self._config.save_every)
            return
        if state["step"] > self._config.steps:
            raise InputError(
                f"train.steps is {self._config.steps}, but the run is at step {state['step']} "
                "already. Raise it."
            )
        if self._config.save_every is None:
            # The checkpoint is that of an earlier stop, and the run may since have gone far beyond.
            self._run.refuse_to_repeat(after=state["step"])
        self._algorithm.load_state_dict(state["algorithm"])
        self._source.load_state_dict(state["source"])
        self.step = self._saved_step = state["step"]
        self._unlogged = state["unlogged"]
        self._restore_best(state)
        self._restore_end(state)
        self._run.name_missing(state.get("records", ()))
        self._run.reopen(self._algorithm.outputs(), self.step, self.last_step)
        self._run.rewind_logs(state["log_sizes"])
        logger.info(f"Resuming after step {self.step}.")

    def _restore_end(self, state: dict[str, Any]) -> None:
        """A run that a callback ended goes on, unless it was cut off before it wrote its model."""
        self._callbacks.load_state_dict(state.get("callbacks", {}))
        if self._early_stopping and state.get("evaluation") == self._evaluation:
            self._early_stopping.load_state_dict(state.get("early_stopping", {}))
        has_model = self._run.ranks.on_main(self._run.model_dir.exists, "reading the run folder")
        if state.get("is_stopped") and not has_model:
            self._callbacks.requests.add("stop")
        self._end_if_due()

    def _restore_best(self, state: dict[str, Any]) -> None:
        checkpoints = self._run.checkpoints
        best = Best(*state["best"]) if state["best"] and self._config.keep_best else None
        checkpoints.earlier_bests = state.get("earlier_bests", [])
        if best is not None and state.get("evaluation", self._evaluation) != self._evaluation:
            logger.info(
                f"The rewards or the held-out rows have changed, so the best step is chosen anew. "
                f"The best so far stays in {checkpoints.path_of(best.step)}."
            )
            checkpoints.earlier_bests, best = [*checkpoints.earlier_bests, best.step], None
        checkpoints.go_on_from(self.step, best)

    @contextmanager
    def _calling_source(self, purpose: str) -> Iterator[dict[str, Any]]:
        """If the source fails or a signal comes, drop the block's work, and save as of before."""
        ranks, before = self._run.ranks, self._source.state_dict()
        own_seeds = seeded(self._config.seed, purpose, self.step, ranks.index)
        with (
            self._saving_on_failure(lambda: before, _is_on_all_ranks),
            own_seeds,
            stoppable(),
            explaining_memory("sampling or scoring"),
        ):
            ranks.check_signals()
            yield before
            ranks.check_signals()

    @contextmanager
    def _updating(self, step: int, source_state: dict[str, Any]) -> Iterator[None]:
        """If the update fails, save so that a resume takes the same batch again."""
        algorithm, before = self._algorithm, self._algorithm.num_updates
        same_on_all_ranks = seeded(self._config.seed, "update", step)
        # An update that is interrupted leaves sharded weights in no state to be gathered.
        can_save = not algorithm.engine.in_lockstep
        with self._saving_on_failure(lambda: source_state) if can_save else nullcontext():
            try:
                with same_on_all_ranks, explaining_memory("updating the weights"):
                    yield
            except (Exception, SystemExit):
                if can_save:
                    algorithm.engine.abandon_update()
                if can_save and algorithm.num_updates > before and self.step > self._saved_step:
                    logger.warning(
                        f"Step {step} failed after {algorithm.num_updates - before} of its "
                        "updates. They stay in the weights, and a resume runs the whole step again."
                    )
                raise

    @contextmanager
    def _saving_on_failure(
        self,
        source_state: Callable[[], dict[str, Any]],
        is_common: Callable[[Exception], bool] = lambda _: False,
    ) -> Iterator[None]:
        """Save if the block fails on all ranks, as one cannot save without the others."""
        try:
            with exit_as_error():
                yield
        except Exception as error:
            is_shared = self._run.ranks.have_all_failed(error) or is_common(error)
            if self.step > self._saved_step and is_shared:
                # The checkpoints keep their own error, which must not hide this one.
                with suppress(WriteError):
                    self._save(source_state(), wait=True)
            raise

    def _is_due(self, every: int | None) -> bool:
        return self.step == self.last_step or (every is not None and self.step % every == 0)

    def _save(self, source_state: dict[str, Any], *, wait: bool) -> None:
        with labelled("save"):
            state = {
                "step": self.step,
                "algorithm": self._algorithm.state_dict(),
                "source": source_state,
                "unlogged": self._unlogged,
                "log_sizes": self._run.log_sizes(),
                "evaluation": self._evaluation,
                "earlier_bests": self._run.checkpoints.earlier_bests,
                "records": self._run.records(),
                "callbacks": self._callbacks.state_dict(),
                "is_stopped": "stop" in self._callbacks.requests,
                "early_stopping": self._early_stopping.state_dict() if self._early_stopping else {},
            }
            self._run.checkpoints.save(self.step, state, self._run.logs(), wait=wait)
        self._saved_step = self.step


def learning_rate_factor(step: int, config: TrainConfig) -> float:
    """Return the share of the peak learning rate at `step`, counted from 1. It is never 0."""
    # As a function of the step, the schedule has no state to save.
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    progress = (step - config.warmup_steps - 1) / (config.steps - config.warmup_steps)
    remaining = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }[config.lr_schedule]
    return config.min_lr_ratio + (1 - config.min_lr_ratio) * remaining


def _is_on_all_ranks(error: Exception) -> bool:
    """The ranks run the same program on the same batch, so they meet the same faults in it."""
    is_own = isinstance(error, RankError | OutOfMemoryError | ExitError)
    return isinstance(error, ThinkRLError) and not is_own
