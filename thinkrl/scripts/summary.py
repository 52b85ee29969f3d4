"""The lines that `thinkrl train` ends with."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from thinkrl.training.result import TrainResult

_HEADLINES = {
    "eval/reward": "Held-out reward",
    "eval/truncated": "Answers cut off",
    "eval/loss": "Held-out loss",
    "eval/accuracy": "Held-out accuracy",
}


def summarise_run(result: "TrainResult") -> str:
    """Compare the model before and after training, and say where it and the report are."""
    lines = [""]
    for key, label in _HEADLINES.items():
        if key in result.eval_after:
            before, after = result.eval_before.get(key), result.eval_after[key]
            lines.append(f"{label}: {_figure(before)} before, {_figure(after)} after")
    if (by_length := result.eval_after.get("eval/length_accuracy")) is not None:
        lines.append(f"Choosing the longer answer would score {by_length:.3f}")
    pairs = [
        (before, after)
        for before, after in zip(result.samples_before, result.samples_after, strict=False)
        if before["prompt"] == after["prompt"]
    ]
    if pairs:
        # A reward model's score of the same text can differ by rounding.
        changed = [(b, a) for b, a in pairs if a["completion"] != b["completion"]]
        improved = [(b, a) for b, a in changed if (a["reward"] or 0) > (b["reward"] or 0)]
        worsened = [(b, a) for b, a in changed if (a["reward"] or 0) < (b["reward"] or 0)]
        before_sample, after_sample = (improved or pairs)[0]
        prompt = after_sample["prompt"]
        lines += [
            f"Of {len(pairs)} answers, {len(improved)} got better and {len(worsened)} got worse. "
            f"{'One that got better' if improved else 'The first'}:",
            f"  Prompt: {_shorten(prompt if isinstance(prompt, str) else prompt[-1]['content'])}",
            f"  Before: {_answer(before_sample)}",
            f"  After:  {_answer(after_sample)}",
        ]
    lines.append(f"The model is in {result.model_dir}")
    if result.report.is_file():
        lines.append(f"The report is in {result.report}")
    return "\n".join(lines)


def _figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def _answer(sample: dict[str, Any]) -> str:
    cut_off = ", cut off" if sample["status"] == "truncated" else ""
    return f"{_shorten(sample['completion'])}  (reward {_figure(sample['reward'])}{cut_off})"


def _shorten(text: Any, width: int = 240) -> str:
    """Put text on one line, and keep both its ends: an answer's verdict comes last."""
    line = " ".join(str(text).split())
    return line if len(line) <= width else f"{line[: width // 2]} [...] {line[-width // 2 :]}"
