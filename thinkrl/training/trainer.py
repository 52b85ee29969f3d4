"""The one training loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from thinkrl.algorithms.base import Algorithm
from thinkrl.training.config import TrainConfig
from thinkrl.training.memory import explaining_memory
from thinkrl.training.run_folder import EVAL_SAMPLES, SAMPLES, RunFolder
from thinkrl.training.schedule import learning_rate_factor
from thinkrl.training.sources import BatchSource
from thinkrl.training.trackers import Tracker
from thinkrl.utils.errors import InputError, ThinkRLError
from thinkrl.utils.logging import logger
from thinkrl.utils.ranks import RankError
from thinkrl.utils.timing import Stopwatch


class Trainer:
    """Takes batches from a source, has the algorithm learn from them, and keeps the record.

    Every rank runs it, and sees the same batches and metrics.

    Attributes:
        step: The number of steps that are done.
    """

    def __init__(
        self, algorithm: Algorithm[Any], source: BatchSource, run: RunFolder, config: TrainConfig
    ) -> None:
        self._algorithm = algorithm
        self._source = source
        self._run = run
        self._config = config
        self.step = 0
        self._source_state = source.state_dict()
        # The metrics of a step that is done, until its evaluation has let it be logged.
        self._unlogged: dict[str, float] | None = {}

    def restore(self) -> None:
        """Go back to the newest checkpoint, or to the start if there is none."""
        state = self._run.checkpoints.load_latest()
        if state is None:
            if self._run.model_dir.exists():
                raise InputError(
                    f"{self._run.path} has finished, and has no checkpoint to go on from. Start a "
                    f"new run with model.name={self._run.model_dir} and another train.output_dir."
                )
            logger.warning("The run stopped before its first checkpoint, so it starts again.")
            self._run.rewind_logs({})
            return
        if state["step"] > self._config.steps:
            raise InputError(
                f"train.steps is {self._config.steps}, but the run is at step {state['step']} "
                "already. Raise it."
            )
        self._algorithm.load_state_dict(state["algorithm"])
        self._source.load_state_dict(state["source"])
        self._run.rewind_logs(state["log_sizes"])
        self.step, self._source_state = state["step"], state["source"]
        self._unlogged = state["unlogged"]
        logger.info(f"Resuming after step {self.step}.")

    def fit(self, trackers: Sequence[Tracker] = ()) -> None:
        """Train to the last step. A fault in the data, a reward or a server leaves a checkpoint."""
        self._record(trackers)
        while self.step < self._config.steps:
            self._unlogged = self._train_step(self.step + 1)
            self._record(trackers)

    def _train_step(self, step: int) -> dict[str, float]:
        self._algorithm.engine.scale_learning_rates(learning_rate_factor(step, self._config))
        clock = Stopwatch()
        with clock("time/step"):
            with self._asking_the_source():
                batch, seen = self._source.next_batch(step)
            with clock("time/update"), explaining_memory("updating the weights"):
                metrics = self._algorithm.learn(batch)
        self.step, self._source_state = step, self._source.state_dict()
        self._run.log_samples(SAMPLES, step, seen.groups)
        return {**metrics, **seen.metrics, **clock.seconds}

    def _record(self, trackers: Sequence[Tracker]) -> None:
        """Evaluate, log and save the step that was just done, as far as each is due."""
        metrics = self._unlogged
        if metrics is None:
            return
        if self.step == 0 or self._is_due(self._config.eval_every):
            clock = Stopwatch()
            with clock("time/eval"), self._asking_the_source():
                seen = self._source.evaluate(self.step)
            if seen.metrics:
                metrics = {**metrics, **seen.metrics, **clock.seconds}
                self._run.log_samples(EVAL_SAMPLES, self.step, seen.groups)
        self._unlogged = None
        if metrics:
            self._run.log_metrics(self.step, metrics)
            for tracker in trackers:
                tracker.log(self.step, metrics)
        if self.step and self._config.save_every and self._is_due(self._config.save_every):
            self._save()

    @contextmanager
    def _asking_the_source(self) -> Iterator[None]:
        """Save if the source fails. It fails on all ranks alike, and between two updates."""
        with explaining_memory("sampling or scoring"):
            try:
                yield
            except ThinkRLError as error:
                if self.step == 0 or isinstance(error, RankError):
                    raise
                self._save()
                kind = InputError if isinstance(error, InputError) else ThinkRLError
                raise kind(
                    f"{error}\nStep {self.step} is saved: add --resume to go on from there."
                ) from error

    def _is_due(self, every: int | None) -> bool:
        return self.step == self._config.steps or (every is not None and self.step % every == 0)

    def _save(self) -> None:
        state = {
            "step": self.step,
            "algorithm": self._algorithm.state_dict(),
            "source": self._source_state,
            "unlogged": self._unlogged,
            "log_sizes": self._run.log_sizes(),
        }
        self._run.checkpoints.save(self.step, state)
