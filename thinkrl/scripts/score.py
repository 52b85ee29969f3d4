"""`thinkrl score`."""

import statistics
from collections import Counter
from typing import Annotated

import typer

import thinkrl
from thinkrl.scripts.shared import NewRows, overrides_like, show


def command(
    data: Annotated[str, typer.Option(help="Rows that hold a completion.")],
    reward: Annotated[str, typer.Option(help="A reward's name, or FILE.py:FUNCTION.")],
    out: NewRows,
    overrides: Annotated[
        list[str] | None, overrides_like("rewards.0.timeout=30 or data.columns.completion=output")
    ] = None,
) -> None:
    """Score rows that already hold a completion. No policy is loaded."""
    results = thinkrl.score(data, reward, overrides or (), out=out)
    given = [result["reward"] for result in results if result["reward"] is not None]
    failures = [result["reward_failure"] for result in results if "reward_failure" in result]
    outcomes = Counter(r.get("reward_outcome") for r in results if r["reward"] is not None)
    mean = f", with a mean reward of {statistics.fmean(given):.4f}" if given else ""
    lines = [f"Scored {len(given)} of {len(results)} rows{mean}, by {reward}."]
    lines += [
        f"  {outcome}: {count} ({count / len(given):.1%} of the scored rows)"
        for outcome, count in outcomes.most_common()
        if outcome
    ]
    if num_skipped := len(results) - len(given) - len(failures):
        lines.append(f"  not scored, as the reward abstained or does not apply: {num_skipped}")
    if failures:
        lines.append(f"  failed: {len(failures)}, first with: {failures[0]}")
    show("\n".join([*lines, f"Wrote {out}"]))
