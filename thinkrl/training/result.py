"""What a finished run reports."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thinkrl.config.run_layout import EVAL_SAMPLES, METRICS, REPORT
from thinkrl.training.saving.run_folder import RunFolder


@dataclass(frozen=True)
class TrainResult:
    """A finished run.

    Attributes:
        output_dir: The run folder.
        model_dir: The trained model and its tokenizer, for `from_pretrained`.
        metrics: The lines of `metrics.jsonl`.
        eval_before: The `eval/...` metrics before training; empty without held-out data.
        eval_after: The same after training.
        samples_before: The held-out completions before training, as lines of `eval_samples.jsonl`.
        samples_after: The completions of the same prompts after training.
    """

    output_dir: Path
    model_dir: Path
    metrics: list[dict[str, Any]]
    eval_before: dict[str, float | None]
    eval_after: dict[str, float | None]
    samples_before: list[dict[str, Any]]
    samples_after: list[dict[str, Any]]

    @property
    def report(self) -> Path:
        """The page that shows the run."""
        return self.output_dir / REPORT

    @classmethod
    def read(cls, run: RunFolder) -> "TrainResult":
        """Collect the result from the logs, which also cover the steps before a resume.

        :meta private:
        """
        metrics = list(run.read(METRICS))
        # A finished run that is resumed may have lost its log.
        first, last = (metrics[0], metrics[-1]) if metrics else ({"step": 0}, {"step": 0})
        # What a callback logs after a step has been logged is on a line of its own.
        last = {
            k: v for line in metrics if line["step"] == last["step"] for k, v in line.items()
        } or last
        samples = [line for line in run.read(EVAL_SAMPLES) if line["step"] in (0, last["step"])]
        return cls(
            output_dir=run.path,
            model_dir=run.model_dir,
            metrics=metrics,
            eval_before=_eval_metrics(first) if first["step"] == 0 else {},
            eval_after=_eval_metrics(last),
            samples_before=[line for line in samples if line["step"] == 0],
            samples_after=[line for line in samples if line["step"] != 0],
        )

    def __repr__(self) -> str:
        shown = ("model_dir", "eval_before", "eval_after")
        steps = self.metrics[-1]["step"] if self.metrics else 0
        values = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
        return f"TrainResult(steps={steps}, {values})"


def _eval_metrics(line: dict[str, Any]) -> dict[str, float | None]:
    return {name: value for name, value in line.items() if name.startswith("eval/")}
