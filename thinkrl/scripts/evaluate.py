"""`thinkrl eval`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import thinkrl
from thinkrl.scripts.shared import ConfigOrRun, folder_or_dated, overrides_like, show
from thinkrl.utils.errors import ThinkRLError

_LABELS = {
    "majority_vote": "majority vote",
    "reward": "mean reward",
    "score": "mean score",
    "tokens": "completion tokens",
    "truncated": "cut off",
    "out_of_turns": "out of turns",
}
_NUMBER_FORMATS = {"reward": ".3f", "score": ".3f", "tokens": ".1f"}


def command(
    config: ConfigOrRun,
    overrides: Annotated[list[str] | None, overrides_like("data.eval.limit=50")] = None,
    model: Annotated[
        str | None, typer.Option("--model", "-m", help="A hub id, a folder or a run folder.")
    ] = None,
    data: Annotated[str | None, typer.Option(help="Rows to evaluate, all of them.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="A new or unfinished folder. By default, runs/eval-DATE-TIME."),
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
    is_sampled = "samples" in summaries[0]
    show(f"{report}\n\nThe {'completions' if is_sampled else 'rows'} and the summary are in {out}")
    if is_sampled and not any("reward" in summary["figures"] for summary in summaries):
        raise ThinkRLError(f"No completion got a score. The reasons are in {rows}.")


def _report(summary: Mapping[str, Any]) -> str:
    lines = [_heading(summary), *_tables(summary["figures"], summary.get("rewards", {}), summary)]
    for name, own in summary.get("sources", {}).items():
        lines += [f"Source '{name}': {own['rows']} rows", *_table(own["figures"], own["rows"])]
    if count := summary.get("rows_without_reward"):
        lines.append(f"No reward applies to {count} of the rows.")
    if count := summary["trained_rows"]:
        lines.append(f"The model's run had {count} of these prompts among its training rows.")
    if comparison := summary.get("comparison"):
        lines += ["", f"Difference from {comparison['baseline']}, paired by row"]
        lines += _tables(comparison["differences"], comparison.get("rewards", {}), summary, "+")
    return "\n".join(lines)


def _tables(
    figures: Mapping[str, Any],
    rewards: Mapping[str, Any],
    summary: Mapping[str, Any],
    sign: str = "",
) -> list[str]:
    """The figures of all rewards together, and of each if there are several."""
    lines = _table(figures, summary["rows"], sign)
    if "accuracy" in figures and summary.get("accuracy_by"):
        lines[list(figures).index("accuracy")] += f"  {_judged_by(summary)}"
    for label, own in rewards.items() if len(summary.get("rewards", ())) > 1 else ():
        lines += [f"Reward '{label}'", *_table(own, summary["rows"], sign)]
    return lines


def _judged_by(summary: Mapping[str, Any]) -> str:
    return f"by {' or '.join(summary['accuracy_by'])}"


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

    title = f"Accuracy {_judged_by(first)}" if name == "accuracy" else "Mean reward"
    lines = [_heading(first), "", title]
    lines += table({depth: summary["figures"] for depth, summary in summaries.items()})
    if "comparison" in first:
        lines += ["", "Difference from the baseline, paired by row"]
        lines += table({d: s["comparison"]["differences"] for d, s in summaries.items()}, "+")
    return "\n".join(lines)


def _heading(summary: Mapping[str, Any]) -> str:
    settings = summary["settings"]
    if "algorithm" in settings:
        against = f", against {settings['reference']['name']}" if settings["reference"] else ""
        model, algorithm = settings["model"]["name"], settings["algorithm"]["name"]
        return f"{model}: {summary['rows']} rows as {algorithm} measures them{against}"
    name = settings["server"]["model"] if settings["server"] else settings["model"]["name"]
    rollout = settings["rollout"]
    return (
        f"{name}: {summary['rows']} rows x {rollout['samples_per_prompt']} at temperature "
        f"{rollout['temperature']:g}, up to {rollout['max_new_tokens']} tokens, with 95% intervals"
    )


def _table(figures: Mapping[str, Mapping[str, Any]], num_rows: int, sign: str = "") -> list[str]:
    labels = {name: _LABELS.get(name, name) for name in figures}
    width = max(map(len, labels.values()), default=0)
    return [_line(labels[n].ljust(width), n, x, num_rows, sign) for n, x in figures.items()]


def _line(label: str, name: str, figure: Mapping[str, Any], num_rows: int, sign: str) -> str:
    from thinkrl.evaluation.estimates import is_share

    form = sign + _NUMBER_FORMATS.get(name, ".1%" if is_share(name) else ".4f")
    line = f"  {label:<18}{format(figure['mean'], form):>8}"
    if figure["low"] is not None:
        line += f"  [{figure['low']:{form}}, {figure['high']:{form}}]"
    return line if figure["rows"] == num_rows else f"{line}  on {figure['rows']} rows"
