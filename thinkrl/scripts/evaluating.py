"""The `eval` and `score` commands."""

import statistics
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from thinkrl.training.config_files import read_config
from thinkrl.utils.errors import InputError, ThinkRLError
from thinkrl.utils.logging import printable

_LABELS = {
    "majority_vote": "majority vote",
    "reward": "mean reward",
    "tokens": "tokens per answer",
    "truncated": "cut off",
}
_NUMBER_FORMATS = {"reward": ".3f", "tokens": ".1f"}


def evaluate(
    config: Annotated[Path, typer.Option("--config", "-c", help="A YAML config or a run folder.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Changes, such as data.eval.limit=50."),
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", "-m", help="A hub id, a folder or a run folder.")
    ] = None,
    data: Annotated[str | None, typer.Option(help="The rows. It sets data.eval.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="A new folder. By default, runs/eval-DATE-TIME.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="An earlier evaluation's folder, to compare with.")
    ] = None,
) -> None:
    """Measure a model or a chat server: accuracy, pass@k and majority vote, with intervals."""
    file = config / "config.yaml" if config.is_dir() else config
    values, named_model = read_config(file), model
    # A run's config names the model that it started from, and not the one that it made.
    if model is None and "library_versions" in values and (file.parent / "metrics.jsonl").is_file():
        model = str(file.parent)
    flags = {"model.name": model, "data.eval": data}
    values = read_config(values, {key: value for key, value in flags.items() if value})
    values = read_config(values, overrides or ())
    if named_model and values.get("server") is not None:
        raise InputError(
            "The config names a server, which --model cannot replace. Add server=null."
        )
    out = (out or Path("runs", time.strftime("eval-%Y%m%d-%H%M%S"))).expanduser()
    from thinkrl.training import evaluating

    summary = evaluating.evaluate(values, out, baseline and baseline.expanduser())
    print(printable(f"{_report(summary)}\n\nThe answers and the summary are in {out}"))
    if "reward" not in summary["figures"]:
        raise ThinkRLError(f"No answer got a score. The reasons are in {out / 'rows.jsonl'}.")


def score(
    data: Annotated[str, typer.Option(help="Rows that hold a completion.")],
    reward: Annotated[str, typer.Option(help="A reward's name, or FILE.py:FUNCTION.")],
    out: Annotated[Path, typer.Option(help="Write JSON Lines to this new file.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="Such as rewards.0.timeout=30 or data.columns.completion=output.",
        ),
    ] = None,
) -> None:
    """Score rows that already hold a completion. No policy is loaded."""
    out = out.expanduser()
    if out.exists() or not out.parent.is_dir():
        raise InputError(f"--out: {out} must be a new file, in a folder that exists.")
    values = read_config({"data": {"eval": data}, "rewards": [reward]}, overrides or ())
    from thinkrl.evaluation.scoring import score_file

    results = score_file(values, out)
    given = [result["reward"] for result in results if result["reward"] is not None]
    failures = [result["reward_failure"] for result in results if "reward_failure" in result]
    outcomes = Counter(result.get("reward_outcome") for result in results)
    mean = f", with a mean reward of {statistics.fmean(given):.4f}" if given else ""
    lines = [f"Scored {len(given)} of {len(results)} rows{mean}."]
    lines += [f"  {outcome}: {count}" for outcome, count in outcomes.most_common() if outcome]
    if failures:
        lines.append(f"  failed: {len(failures)}, first with: {failures[0]}")
    print(printable("\n".join([*lines, f"Wrote {out}"])))


def _report(summary: Mapping[str, Any]) -> str:
    settings, num_rows = summary["settings"], summary["rows"]
    name = settings["server"]["model"] if settings["server"] else settings["model"]["name"]
    rollout = settings["rollout"]
    lines = [
        f"{name}: {num_rows} rows x {rollout['samples_per_prompt']} at temperature "
        f"{rollout['temperature']:g}, up to {rollout['max_new_tokens']} tokens, with 95% intervals",
        *_table(summary["figures"], num_rows),
    ]
    if comparison := summary.get("comparison"):
        lines += ["", f"Difference from {comparison['baseline']}, paired by row"]
        lines += _table(comparison["differences"], num_rows, sign="+")
    return "\n".join(lines)


def _table(figures: Mapping[str, Mapping[str, Any]], num_rows: int, sign: str = "") -> list[str]:
    lines = []
    for name, figure in figures.items():
        form = sign + _NUMBER_FORMATS.get(name, ".1%")
        line = f"  {_LABELS.get(name, name):<18}{format(figure['mean'], form):>8}"
        if figure["low"] is not None:
            line += f"  [{figure['low']:{form}}, {figure['high']:{form}}]"
        lines.append(line if figure["rows"] == num_rows else f"{line}  on {figure['rows']} rows")
    return lines
