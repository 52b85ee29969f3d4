"""The `eval` and `score` commands."""

import statistics
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import thinkrl
from thinkrl.scripts.shared import (
    folder_or_dated,
    overrides_like,
    show,
)
from thinkrl.utils.errors import ThinkRLError

_LABELS = {
    "majority_vote": "majority vote",
    "reward": "mean reward",
    "tokens": "tokens per answer",
    "truncated": "cut off",
}
_NUMBER_FORMATS = {"reward": ".3f", "tokens": ".1f"}


def evaluate(
    config: Annotated[Path, typer.Option("--config", "-c", help="A YAML config or a run folder.")],
    overrides: Annotated[list[str] | None, overrides_like("data.eval.limit=50")] = None,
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
    depths: Annotated[
        str | None, typer.Option(help="Evaluate a looped model at each depth: all, or like 1,2,4.")
    ] = None,
) -> None:
    """Measure a model or a chat server: accuracy, pass@k and majority vote, with intervals."""
    out = folder_or_dated(out, "eval")
    result = thinkrl.evaluate(
        config, overrides or (), out=out, model=model, data=data, baseline=baseline, depths=depths
    )
    if depths is None:
        summaries = [result]
        report, rows = _report(result), out / "rows.jsonl"
    else:
        summaries = list(result["depths"].values())
        report, rows = _report_depths(result["depths"]), out / "depth-*" / "rows.jsonl"
    show(f"{report}\n\nThe answers and the summary are in {out}")
    if not any("reward" in summary["figures"] for summary in summaries):
        raise ThinkRLError(f"No answer got a score. The reasons are in {rows}.")


def score(
    data: Annotated[str, typer.Option(help="Rows that hold a completion.")],
    reward: Annotated[str, typer.Option(help="A reward's name, or FILE.py:FUNCTION.")],
    out: Annotated[Path, typer.Option(help="Write JSON Lines to this new file.")],
    overrides: Annotated[
        list[str] | None, overrides_like("rewards.0.timeout=30 or data.columns.completion=output")
    ] = None,
) -> None:
    """Score rows that already hold a completion. No policy is loaded."""
    results = thinkrl.score(data, reward, overrides or (), out=out)
    given = [result["reward"] for result in results if result["reward"] is not None]
    failures = [result["reward_failure"] for result in results if "reward_failure" in result]
    outcomes = Counter(result.get("reward_outcome") for result in results)
    mean = f", with a mean reward of {statistics.fmean(given):.4f}" if given else ""
    lines = [f"Scored {len(given)} of {len(results)} rows{mean}."]
    lines += [f"  {outcome}: {count}" for outcome, count in outcomes.most_common() if outcome]
    if failures:
        lines.append(f"  failed: {len(failures)}, first with: {failures[0]}")
    show("\n".join([*lines, f"Wrote {out}"]))


def _report(summary: Mapping[str, Any]) -> str:
    lines = [_heading(summary), *_table(summary["figures"], summary["rows"])]
    if comparison := summary.get("comparison"):
        lines += ["", f"Difference from {comparison['baseline']}, paired by row"]
        lines += _table(comparison["differences"], summary["rows"], sign="+")
    return "\n".join(lines)


def _report_depths(summaries: Mapping[int, Mapping[str, Any]]) -> str:
    """A line for each depth: its accuracy, or its mean reward if a depth has no accuracy."""
    first = next(iter(summaries.values()))
    name = "accuracy" if all("accuracy" in s["figures"] for s in summaries.values()) else "reward"

    def table(by_depth: Mapping[int, Mapping[str, Any]], sign: str = "") -> list[str]:
        return [
            _line(f"depth {depth}", name, figures[name], first["rows"], sign)
            for depth, figures in by_depth.items()
            if name in figures
        ]

    lines = [_heading(first), "", _LABELS.get(name, name).capitalize()]
    lines += table({depth: summary["figures"] for depth, summary in summaries.items()})
    if "comparison" in first:
        lines += ["", "Difference from the baseline, paired by row"]
        lines += table({d: s["comparison"]["differences"] for d, s in summaries.items()}, "+")
    return "\n".join(lines)


def _heading(summary: Mapping[str, Any]) -> str:
    settings = summary["settings"]
    name = settings["server"]["model"] if settings["server"] else settings["model"]["name"]
    rollout = settings["rollout"]
    return (
        f"{name}: {summary['rows']} rows x {rollout['samples_per_prompt']} at temperature "
        f"{rollout['temperature']:g}, up to {rollout['max_new_tokens']} tokens, with 95% intervals"
    )


def _table(figures: Mapping[str, Mapping[str, Any]], num_rows: int, sign: str = "") -> list[str]:
    return [_line(_LABELS.get(n, n), n, figure, num_rows, sign) for n, figure in figures.items()]


def _line(label: str, name: str, figure: Mapping[str, Any], num_rows: int, sign: str) -> str:
    form = sign + _NUMBER_FORMATS.get(name, ".1%")
    line = f"  {label:<18}{format(figure['mean'], form):>8}"
    if figure["low"] is not None:
        line += f"  [{figure['low']:{form}}, {figure['high']:{form}}]"
    return line if figure["rows"] == num_rows else f"{line}  on {figure['rows']} rows"
