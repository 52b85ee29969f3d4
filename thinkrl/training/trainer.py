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

    Attributes:
        step: The number of steps that are done.
    """

    def __init__(
        self,
        algorithm: Algorithm[Any],
        source: BatchSource,
        run: RunFolder,
        config: TrainConfig,
        evaluation: str,
    ) -> None:
        self._evaluation = evaluation
        self._algorithm = algorithm
        self._source = source
        self._run = run
        self._config = config
        self.step = self._saved_step = 0
        # The metrics of a step that is done, until its evaluation has let it be logged.
        self._unlogged: dict[str, float] | None = {}

    def fit(self, trackers: Sequence[Tracker] = ()) -> None:
        """Train to the last step. A signal or a fault saves the steps that are done."""
        run = self._run
        self._record(trackers)
        for step in range(self.step + 1, self._config.steps + 1):
            run.checkpoints.check()
            is_profiled = step in self._config.profile
            with profiling(step, run.path / "profile", run.ranks) if is_profiled else nullcontext():
                self._unlogged = self._train_step(step)
                self._record(trackers)
        run.checkpoints.wait()

    def _train_step(self, step: int) -> dict[str, float]:
        self._algorithm.engine.scale_learning_rates(learning_rate_factor(step, self._config))
        clock = Stopwatch()
        with clock("time/step"):
            with self._calling_source("batch") as before:
                batch, seen = self._source.next_batch(step)
            with clock("time/update"), self._updating(step, before):
                metrics = self._algorithm.learn(batch)
        self.step = step
        self._run.log_samples(SAMPLES, step, seen.groups)
        return {**metrics, **seen.metrics, **clock.seconds}

    def _record(self, trackers: Sequence[Tracker]) -> None:
        """Evaluate, log and save the step that was just done, as far as each is due."""
        if (metrics := self._unlogged) is None:
            return
        if self.step == 0 or self._is_due(self._config.eval_every):
            metrics = metrics | self._evaluate()
        self._unlogged = None
        if metrics:
            self._log(metrics, trackers)
        if self.step and self._config.save_every:
            self._save_if_due(metrics)

    def _evaluate(self) -> dict[str, float]:
        clock = Stopwatch()
        with clock("time/eval"), self._calling_source("evaluation"):
            seen = self._source.evaluate(self.step)
        if not seen.metrics:
            return {}
        self._run.log_samples(EVAL_SAMPLES, self.step, seen.groups)
        return {**seen.metrics, **clock.seconds}

    def _log(self, metrics: dict[str, float], trackers: Sequence[Tracker]) -> None:
        self._run.log_metrics(self.step, metrics)
        with self._saving_on_failure(self._source.state_dict):
            self._run.write(partial(log_to_all, trackers, self.step, metrics))

    def _save_if_due(self, metrics: dict[str, float]) -> None:
        is_best = self._config.keep_best and self._run.checkpoints.rate(self.step, metrics)
        if is_best or self._is_due(self._config.save_every):
            with self._calling_source("settling"):
                self._source.settle()
            self._save(self._source.state_dict(), wait=self.step == self._config.steps)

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
        self._run.name_missing(state.get("records", ()))
        self._run.reopen(self._algorithm.outputs(), self.step, self._config.steps)
        self._run.rewind_logs(state["log_sizes"])
        logger.info(f"Resuming after step {self.step}.")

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
        return self.step == self._config.steps or (every is not None and self.step % every == 0)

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
