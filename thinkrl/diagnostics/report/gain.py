"""The change on held-out data, and how far chance in the choice of rows could explain it."""

import hashlib
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from thinkrl.diagnostics.report.logs import Line, Log
from thinkrl.utils.pages import encode

RowKey = tuple[bytes, int]
Scores = Mapping[RowKey, float]

HEADLINES = ("eval/reward", "eval/teacher_kl", "eval/accuracy", "eval/loss")
# The bootstrap's cost grows with the rows, and by here the normal interval agrees with it.
_MAX_BOOTSTRAP_ROWS = 2000
_Z = statistics.NormalDist().inv_cdf(0.975)
_HUGE = 1e100
_MAX_REWARDS = 16


def held_out_gain(evaluations: Sequence[Line], log: Log) -> tuple[dict[str, Any] | None, Scores]:
    """Compare a run's first evaluation with its last.

    Returns:
        The headline, unless nothing was evaluated; and each row's last score.
    """
    if not evaluations:
        return None, {}
    first, last = evaluations[0], evaluations[-1]
    metric = next(name for name in HEADLINES if name in last)
    before, after = _finite(first.get(metric)), _finite(last[metric])
    gain: dict[str, Any] = {
        "metric": metric,
        "steps": [first["step"], last["step"]],
        "before": before,
        "after": after,
        **{
            name: [_finite(line.get(f"eval/{name}")) for line in (first, last)]
            for name in ("truncated", "out_of_turns", "unscored")
        },
        "rewards": means_by_reward(first, last),
        "length_accuracy": _finite(last.get("eval/length_accuracy")),
    }
    scores = scores_by_row(log.lines(log.span(last["step"])))
    if first is not last and before is not None and after is not None:
        earlier = scores_by_row(log.lines(log.span(first["step"])))
        change = paired_change(earlier, scores) or _unpaired_change(earlier, scores)
        gain["change"] = oriented(change, metric) or {"mean": after - before}
    return gain, scores


def oriented(change: dict[str, Any] | None, metric: str) -> dict[str, Any] | None:
    """Turn a change in `scores_by_row` into one of the metric, which is a KL's opposite."""
    if change is None or metric != "eval/teacher_kl":
        return change
    interval = [None if end is None else -end for end in reversed(change["interval"])]
    return change | {"mean": -change["mean"], "interval": interval, "is_lower_better": True}


def paired_change(before: Scores, after: Scores) -> dict[str, Any] | None:
    """Return the mean change row by row with its 95% interval, if most rows are in both."""
    changes = [after[row] - before[row] for row in before if row in after]
    if len(changes) < max(min(len(before), len(after)) / 2, 2):
        return None
    mean = statistics.fmean(changes)
    low: float | None
    high: float | None
    if len(changes) > _MAX_BOOTSTRAP_ROWS:
        margin = _Z * statistics.stdev(changes) / math.sqrt(len(changes))
        low, high = mean - margin, mean + margin
    else:
        # SciPy takes a second to import, and an offline run's report has no use for it.
        from thinkrl.evaluation.estimates import mean_interval

        _, low, high = mean_interval(changes)
    better, worse = rows_that_moved(before, after)
    return {
        "mean": mean,
        "interval": [low, high],
        "is_paired": True,
        "rows": len(changes),
        "rows_left_out": len(before.keys() ^ after.keys()),
        "better": len(better),
        "worse": len(worse),
    }


def rows_that_moved(before: Scores, after: Scores) -> tuple[list[RowKey], list[RowKey]]:
    """Return the rows whose score rose, and those whose score fell."""
    # A reward model's score of the same text can differ by rounding.
    rounding = 1e-5 * max(map(abs, after.values()), default=0)
    changes = {row: after[row] - before[row] for row in before if row in after}
    better = [row for row, change in changes.items() if change > rounding]
    return better, [row for row, change in changes.items() if change < -rounding]


def means_by_reward(first: Line, last: Line) -> list[tuple[str, float | None, float | None]]:
    """Return each reward's label and its two held-out means, if the sum has several parts."""
    matches = (re.fullmatch("eval/reward/(.{1,200})/failures", name) for name in last)
    keys = {match[1]: f"eval/reward/{match[1]}/mean" for match in matches if match}
    means = [
        (label, _finite(first.get(k)), _finite(last[k])) for label, k in keys.items() if k in last
    ]
    return means[:_MAX_REWARDS] if len(means) > 1 else []


def _unpaired_change(before: Scores, after: Scores) -> dict[str, Any] | None:
    rows = min(len(before), len(after))
    if rows < 2:
        return None
    mean = statistics.fmean(after.values()) - statistics.fmean(before.values())
    variance = sum(statistics.variance(side.values()) / len(side) for side in (before, after))
    margin = _Z * math.sqrt(variance)
    return {"mean": mean, "interval": [mean - margin, mean + margin], "rows": rows}


def by_row(samples: Iterable[Line]) -> Iterator[tuple[RowKey, Line]]:
    """Name a row by its prompt, as a resumed run may have other rows, and by which repeat it is."""
    repeats: Counter[bytes] = Counter()
    for line in samples:
        prompt = hashlib.sha256(encode(line.get("prompt")).encode()).digest()
        repeats[prompt] += 1
        yield (prompt, repeats[prompt]), line


def scores_by_row(samples: Iterable[Line]) -> Scores:
    """Return the reward of each row that has one, or else minus its KL to a teacher."""
    scores = {}
    for row, line in by_row(samples):
        if (reward := _finite(line.get("reward"))) is not None:
            scores[row] = reward
        elif (kl := teacher_kl_of(line)) is not None:
            scores[row] = -kl
    return scores


def teacher_kl_of(sample: Line) -> float | None:
    """Return a held-out completion's KL per token, if its run has a teacher and no rewards."""
    notes = sample.get("notes")
    is_noted = isinstance(notes, Mapping) and not sample.get("rewards")
    return _finite(sample["notes"].get("teacher_kl")) if is_noted else None


def _finite(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and abs(value) < _HUGE else None
