"""The progress of a run, in a terminal, a log file or a notebook."""

import html
import time
from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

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


class ProgressTracker:
    """A progress bar with the reward and the time left, or a line per step in a log file.

    In a notebook it is one output that is updated, with a table of the evaluations.
    """

    def __init__(self, first_step: int, last_step: int, output: Console = console) -> None:
        self._last_step = last_step
        self._start = (first_step, time.monotonic())
        self._latest: dict[str, float] = {}
        self._console = output
        self._notebook = _NotebookProgress(first_step, last_step) if output.is_jupyter else None
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(bar_width=16),
            TextColumn("{task.description}", markup=False),
            console=output,
            disable=not output.is_terminal or output.is_jupyter,
            refresh_per_second=1,
        )
        self._task = self._bar.add_task("starting", total=last_step, completed=first_step)
        self._bar.start()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        # Ctrl-C also ends a `tee` that reads the output, and a broken pipe would prevent the save.
        if is_stopping():
            return
        # A bar keeps the last evaluation in view. In a log, it would read as a new one each step.
        if self._bar.disable and self._notebook is None:
            self._latest.clear()
        self._latest |= {key: metrics[key] for key in _HEADLINES if key in metrics}
        # An on-policy loss is near 0 by construction, so it is shown only where nothing else is.
        if self._latest.keys() & {"reward/mean", "teacher_kl"}:
            self._latest.pop("loss", None)
        parts = [
            f"{label} {self._latest[k]:.3f}" for k, label in _HEADLINES.items() if k in self._latest
        ]
        parts += [f"epoch {metrics['epoch']:.2f}"] if "epoch" in metrics else []
        first_step, started = self._start
        if step == first_step:
            self._start = (step, time.monotonic())
        elif step < self._last_step:
            left = (time.monotonic() - started) / (step - first_step) * (self._last_step - step)
            parts.append(f"{format_duration(left)} left")
        self._bar.update(self._task, completed=step, description="  ".join(parts), refresh=True)
        if self._notebook is not None:
            self._notebook.show(step, "  ".join(parts), metrics)
        elif self._bar.disable:
            self._console.print(f"step {step}/{self._last_step}  {'  '.join(parts)}")

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()


class _NotebookProgress:
    """Plain HTML, which needs no widgets and is still there when the notebook is opened again."""

    def __init__(self, first_step: int, last_step: int) -> None:
        from IPython.display import DisplayHandle

        self._last_step, self._handle = last_step, DisplayHandle()
        self._evaluations: dict[int, dict[str, float]] = {}
        self._handle.display(self._bundle(first_step, "starting"), raw=True)

    def show(self, step: int, text: str, metrics: Mapping[str, float]) -> None:
        shown = (key for key in _HEADLINES if key.startswith("eval/") and key in metrics)
        if figures := {_HEADLINES[key]: metrics[key] for key in shown}:
            self._evaluations[step] = figures
        self._handle.update(self._bundle(step, text), raw=True)

    def _bundle(self, step: int, text: str) -> dict[str, str]:
        line = f"step {step}/{self._last_step}  {text}"
        page = f'<progress value="{step}" max="{self._last_step}"></progress> '
        page += html.escape(line).replace("  ", " &middot; ")
        if self._evaluations:
            labels = next(iter(self._evaluations.values()))
            rows = ["<th>step</th>" + "".join(f"<th>{label}</th>" for label in labels)]
            for at, figures in self._evaluations.items():
                rows.append(
                    f"<td>{at}</td>" + "".join(f"<td>{v:.3f}</td>" for v in figures.values())
                )
            page += f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
        return {"text/plain": line, "text/html": page}


def format_duration(seconds: float) -> str:
    """Write a duration as `4:05` or `1:04:05`."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{rest:02d}" if hours else f"{minutes}:{rest:02d}"
