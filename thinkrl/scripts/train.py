"""`thinkrl train`."""

import re
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from typing import Annotated, Any

import typer

import thinkrl
from thinkrl.scripts.shared import is_main_process, overrides_like, show

_SCORES = {
    "eval/reward": "Held-out reward",
    "eval/teacher_kl": "Held-out KL to the teacher",
    "eval/loss": "Held-out loss",
    "eval/accuracy": "Held-out accuracy",
}
_SOURCE_SCORE = r"eval/sources/[^/]+/(reward|teacher_kl|loss|accuracy)"
_SHARES = {
    "eval/truncated": "Completions cut off",
    "eval/out_of_turns": "Out of turns",
    "eval/unscored": "Without a score",
}


def command(
    config: Annotated[
        Path | None, typer.Option("--config", "-c", help="A YAML config, or a run to resume.")
    ] = None,
    overrides: Annotated[list[str] | None, overrides_like("train.steps=5")] = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            help="Continue the config's run, or the run folder that follows.",
        ),
    ] = False,
) -> None:
    """Train a model. An earlier run is never overwritten."""
    words = overrides or []
    # An option's value cannot be optional, so a run folder arrives among the overrides.
    folders = (word for word in words if "=" not in word or Path(word).is_dir())
    run = next(folders, None) if resume else None
    result = thinkrl.train(config, [word for word in words if word != run], resume=run or resume)
    if is_main_process():
        show(summarise_run(result))


def summarise_run(result: "thinkrl.TrainResult") -> str:
    """Compare the model before and after training, and say where it and the report are."""
    lines = ["", *_figures(result.eval_before, result.eval_after), *_changed_completions(result)]
    lines.append(f"The model is in {result.model_dir}")
    if result.report.is_file():
        lines.append(f"The report is in {result.report}")
    return "\n".join(lines)


def _figures(before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    """Yield the figures of the report's summary, in its units."""
    from thinkrl.diagnostics.report.gain import means_by_reward  # `--help` has no need of it.

    for key, label in _SCORES.items():
        if key in after:
            yield f"{label}: {_figure(before.get(key))} before, {_figure(after[key])} after"
    for label, first, last in means_by_reward(before, after):
        yield f"  Reward '{label}': {_figure(first)} before, {_figure(last)} after"
    for key in (key for key in after if re.fullmatch(_SOURCE_SCORE, key)):
        _, _, name, what = key.split("/")
        change = f"{_figure(before.get(key))} before, {_figure(after[key])} after"
        yield f"  Source '{name}', {what}: {change}"
    for key, label in _SHARES.items():
        if key in after and (key == "eval/truncated" or before.get(key) or after[key]):
            yield f"{label}: {_percent(before.get(key))} before, {_percent(after[key])} after"
    if (by_length := after.get("eval/length_accuracy")) is not None:
        yield f"Choosing the longer completion would score {_figure(by_length)}"


def _changed_completions(result: "thinkrl.TrainResult") -> Iterator[str]:
    from thinkrl.diagnostics.report.gain import by_row, rows_that_moved, scores_by_row

    before, after = scores_by_row(result.samples_before), scores_by_row(result.samples_after)
    if not (rows := [row for row in before if row in after]):
        return
    better, worse = rows_that_moved(before, after)
    shown = (better or rows)[0]
    first, last = (dict(by_row(s))[shown] for s in (result.samples_before, result.samples_after))
    prompt = last["prompt"]
    yield (
        f"Of {len(rows)} completions, {len(better)} got better and {len(worse)} got worse. "
        f"{'One that got better' if better else 'The first'}:"
    )
    yield f"  Prompt: {_shorten(prompt if isinstance(prompt, str) else prompt[-1]['content'])}"
    yield f"  Before: {_completion(first)}"
    yield f"  After:  {_completion(last)}"


def _figure(value: float | None) -> str:
    if value is None:
        return "none"
    if 0 < abs(value) < 1e-3 or abs(value) >= 1e9:
        return f"{value:.3g}"
    return f"{_rounded(value, '1' if abs(value) >= 1000 else '0.001'):,}"


def _percent(share: float | None) -> str:
    if share is None:
        return "none"
    return "<0.1%" if 0 < share < 1e-3 else f"{float(_rounded(share * 1000, '1')) / 10:g}%"


def _rounded(value: float, unit: str) -> Decimal:
    """Round a tie, such as 1 in 16, as the report's JavaScript does."""
    return Decimal(value).quantize(Decimal(unit), ROUND_HALF_UP)


def _completion(sample: dict[str, Any]) -> str:
    from thinkrl.diagnostics.report.gain import teacher_kl_of

    limit = ", out of turns" if sample.get("out_of_turns") else ", cut off"
    ending = limit if sample["status"] == "truncated" else ""
    kl = teacher_kl_of(sample)
    score = f"reward {_figure(sample['reward'])}" if kl is None else f"KL {_figure(kl)}"
    return f"{_shorten(sample['completion'])}  ({score}{ending})"


def _shorten(text: Any, width: int = 240) -> str:
    """Put text on one line, and keep both its ends: a final answer comes last."""
    line = " ".join(str(text).split())
    return line if len(line) <= width else f"{line[: width // 2]} [...] {line[-width // 2 :]}"
