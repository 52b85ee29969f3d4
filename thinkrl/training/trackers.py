"""Live views of a run's metrics: the progress bar, TensorBoard and Weights & Biases."""

import math
import os
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from thinkrl.training.saving.run_folder import RunFolder
from thinkrl.utils.logging import console
from thinkrl.utils.stopping import is_stopping

# The metrics that the progress display shows, where a run has them.
_HEADLINES = {
    "reward/mean": "reward",
    "teacher_kl": "teacher KL",
    "loss": "loss",
    "eval/reward": "held-out reward",
    "eval/teacher_kl": "held-out teacher KL",
    "eval/loss": "held-out loss",
    "eval/accuracy": "held-out accuracy",
}


class Tracker(Protocol):
    """Receives each step's metrics."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record one step. Step 0 has only the first evaluation."""

    def close(self) -> None:
        """Flush and release."""


def log_to_all(trackers: Sequence[Tracker], step: int, metrics: Mapping[str, float]) -> None:
    """Give one step to each tracker."""
    for tracker in trackers:
        tracker.log(step, metrics)


class ProgressTracker:
    """A progress bar with the reward and the time left, or a line per step in a log file."""

    def __init__(self, first_step: int, last_step: int, output: Console = console) -> None:
        self._last_step = last_step
        self._start = (first_step, time.monotonic())
        self._latest: dict[str, float] = {}
        self._console = output
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(bar_width=16),
            TextColumn("{task.description}", markup=False),
            console=output,
            disable=not output.is_terminal,
            refresh_per_second=1,
        )
        self._task = self._bar.add_task("starting", total=last_step, completed=first_step)
        self._bar.start()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        # Ctrl-C also ends a `tee` that reads the output, and a broken pipe would prevent the save.
        if is_stopping():
            return
        # A bar keeps the last evaluation in view. In a log, it would read as a new one each step.
        if self._bar.disable:
            self._latest.clear()
        self._latest |= {key: metrics[key] for key in _HEADLINES if key in metrics}
        # An on-policy loss is near 0 by construction, so it is shown only where nothing else is.
        if self._latest.keys() & {"reward/mean", "teacher_kl"}:
            self._latest.pop("loss", None)
        parts = [
            f"{label} {self._latest[k]:.3f}" for k, label in _HEADLINES.items() if k in self._latest
        ]
        first_step, started = self._start
        if step == first_step:
            self._start = (step, time.monotonic())
        elif step < self._last_step:
            left = (time.monotonic() - started) / (step - first_step) * (self._last_step - step)
            parts.append(f"{format_duration(left)} left")
        self._bar.update(self._task, completed=step, description="  ".join(parts), refresh=True)
        if self._bar.disable:
            self._console.print(f"step {step}/{self._last_step}  {'  '.join(parts)}")

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()


def format_duration(seconds: float) -> str:
    """Write a duration as `4:05` or `1:04:05`."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{rest:02d}" if hours else f"{minutes}:{rest:02d}"


class TensorBoardTracker:
    """Writes event files to the run's `tensorboard/`."""

    def __init__(self, run: RunFolder, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Hides the steps that an interrupted run logged after its last checkpoint.
        purge_step = first_step + 1 if first_step else 0
        self._writer = SummaryWriter(str(run.path / "tensorboard"), purge_step=purge_step)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if math.isfinite(value):
                self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class WandbTracker:
    """Logs to Weights & Biases, which its own `WANDB_*` environment variables configure."""

    def __init__(self, run: RunFolder, first_step: int) -> None:
        import wandb

        id_file = run.path / "wandb_run_id"
        if not id_file.is_file():
            id_file.write_text(uuid.uuid4().hex)
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "thinkrl"),
            name=os.environ.get("WANDB_NAME", run.path.name),
            id=id_file.read_text(),
            resume="allow",
            dir=run.path,
            config=run.settings,
        )
        # wandb drops a step lower than one it has seen, as a resumed run's can be.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def close(self) -> None:
        self._run.finish()


TRACKERS: dict[str, Callable[[RunFolder, int], Tracker]] = {
    "tensorboard": TensorBoardTracker,
    "wandb": WandbTracker,
}
