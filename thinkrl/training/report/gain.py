"""The change on held-out data, and how far chance in the choice of rows could explain it."""

import hashlib
import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from thinkrl.training.report.logs import Line, Log
from thinkrl.utils.pages import encode

Scores = Mapping[tuple[bytes, int], float]

_HEADLINES = ("eval/reward", "eval/accuracy", "eval/loss")
# The bootstrap's cost grows with the rows, and by here the normal interval agrees with it.
_MAX_BOOTSTRAP_ROWS = 2000
_Z = statistics.NormalDist().inv_cdf(0.975)
_HUGE = 1e100


def held_out_gain(evaluations: Sequence[Line], log: Log) -> tuple[dict[str, Any] | None, Scores]:
    """Compare a run's first evaluation with its last.

    Returns:
        The headline, unless nothing was evaluated; and each row's last reward.
    """
    if not evaluations:
        return None, {}
    first, last = evaluations[0], evaluations[-1]
    metric = next(name for name in _HEADLINES if name in last)
    before, after = _finite(first.get(metric)), _finite(last[metric])
    gain: dict[str, Any] = {
        "metric": metric,
        "steps": [first["step"], last["step"]],
        "before": before,
        "after": after,
        "truncated": [_finite(line.get("eval/truncated")) for line in (first, last)],
        "length_accuracy": _finite(last.get("eval/length_accuracy")),
    }
    scores = _scores(log, last["step"])
    if first is not last and before is not None and after is not None:
        earlier = _scores(log, first["step"])
        change = paired_change(earlier, scores) or _unpaired_change(earlier, scores)
        gain["change"] = change or {"mean": after - before}
    return gain, scores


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
        from thinkrl.evaluation.estimates import bootstrap_interval

        _, low, high = bootstrap_interval(changes)
    # A reward model's score of the same text can differ by rounding.
    rounding = 1e-5 * max(map(abs, after.values()))
    return {
        "mean": mean,
        "interval": [low, high],
        "is_paired": True,
        "rows": len(changes),
        "rows_left_out": len(before.keys() ^ after.keys()),
        "better": sum(change > rounding for change in changes),
        "worse": sum(change < -rounding for change in changes),
    }


def _unpaired_change(before: Scores, after: Scores) -> dict[str, Any] | None:
    rows = min(len(before), len(after))
    if rows < 2:
        return None
    mean = statistics.fmean(after.values()) - statistics.fmean(before.values())
    variance = sum(statistics.variance(side.values()) / len(side) for side in (before, after))
    margin = _Z * math.sqrt(variance)
    return {"mean": mean, "interval": [mean - margin, mean + margin], "rows": rows}


def _scores(log: Log, step: int) -> Scores:
    """Name a row by its prompt, as a resumed run may have other rows, and by which repeat it is."""
    scores = {}
    repeats: Counter[bytes] = Counter()
    for line in log.lines(log.span(step)):
        prompt = hashlib.sha256(encode(line.get("prompt")).encode()).digest()
        repeats[prompt] += 1
        if (reward := _finite(line.get("reward"))) is not None:
            scores[prompt, repeats[prompt]] = reward
    return scores


def _finite(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and abs(value) < _HUGE else None
