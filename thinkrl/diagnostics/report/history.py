"""One pass over `metrics.jsonl`: the curves, the time spent, and the first and last evaluation."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

from thinkrl.diagnostics.report.gain import HEADLINES
from thinkrl.diagnostics.report.logs import Line, Log
from thinkrl.utils.pages import encode

_MIN_POINTS, _MAX_POINTS = 50, 1000
_MAX_METRICS = 250
_MAX_NAME_LENGTH = 200
_NUMBERS = {int, float, type(None)}
# Sums of values below this cannot overflow.
_HUGE = 1e290
_PHASES = {
    "time/sample": "Sampling",
    "time/reward": "Scoring",
    "time/update": "Updating",
    "time/eval": "Evaluating",
}
_TIMES = (*_PHASES, "time/step")


class _Point(NamedTuple):
    """A metric over some steps. With no finite value among them, it is a gap in the curve."""

    step: int
    num_values: int
    total: float
    low: float
    high: float

    @classmethod
    def merge(cls, points: Sequence["_Point"]) -> "_Point":
        steps, counts, totals, lows, highs = zip(*points, strict=True)
        return cls(steps[-1], sum(counts), sum(totals), min(lows), max(highs))


class History:
    """Takes in a run's metrics as `read` yields them, and keeps a bounded number of points.

    Attributes:
        last_step: The newest logged step.
        evaluations: The first and the last line with held-out metrics, if there are any.
        is_missing_metrics: Whether names were left out, for their number or their length.
    """

    def __init__(self, log: Log) -> None:
        self._log = log
        self.last_step = log.last_step() or 0
        self.evaluations: list[Line] = []
        self.is_missing_metrics = False
        self._stride = max(math.ceil(self.last_step / _MAX_POINTS), 1)
        self._points: dict[str, list[_Point]] = {}
        self._num_missing: Counter[str] = Counter()

    def read(self) -> Iterator[Line]:
        """Yield the lines, so that the diagnosis needs no pass of its own."""
        # Rounding up gives step 0, the untrained model, a point of its own.
        for _, group in groupby(self._lines(), lambda line: -(-line["step"] // self._stride)):
            lines = list(group)
            for name in dict.fromkeys(chain.from_iterable(lines)):
                self._add(name, lines)
            yield from lines

    def curves(self, num_bytes: int) -> tuple[list[dict[str, Any]], int]:
        """Return the curves within `num_bytes`, and the most steps that one point stands for."""
        factor, names = 1, list(self._points)
        while len(encode(curves := [self._curve(name, factor) for name in names])) > num_bytes:
            if self.last_step > _MIN_POINTS * self._stride * factor:
                factor *= 2
            else:
                names, self.is_missing_metrics = names[: len(names) // 2], True
        return curves, self._stride * factor

    def seconds(self) -> list[tuple[str, float]]:
        """Return the time of each phase that took any."""
        totals = {name: sum(point.total for point in self._points.get(name, ())) for name in _TIMES}
        phases = {label: totals[name] for name, label in _PHASES.items()}
        # Evaluation is outside time/step.
        phases["Other"] = totals["time/step"] + totals["time/eval"] - sum(phases.values())
        return [(label, seconds) for label, seconds in phases.items() if seconds > 1e-9]

    def _lines(self) -> Iterator[Line]:
        for line in self._log.lines():
            if not _NUMBERS.issuperset(map(type, line.values())):
                self._log.num_damaged += 1
                continue
            if not line.keys().isdisjoint(HEADLINES):
                self.evaluations[1:] = [line]
            yield line

    def _add(self, name: str, lines: Sequence[Line]) -> None:
        if name == "step":
            return
        is_full = len(self._points) >= _MAX_METRICS and name not in self._points
        if len(name) > _MAX_NAME_LENGTH or (is_full and name not in _TIMES):
            self.is_missing_metrics = True
            return
        logged = [line[name] for line in lines if name in line]
        values = [value for value in logged if value is not None and -_HUGE < value < _HUGE]
        self._num_missing[name] += len(logged) - len(values)
        step = next(line["step"] for line in reversed(lines) if name in line)
        low, high = min(values, default=math.inf), max(values, default=-math.inf)
        self._points.setdefault(name, []).append(_Point(step, len(values), sum(values), low, high))

    def _curve(self, name: str, factor: int) -> dict[str, Any]:
        points = self._points[name]
        if factor > 1:
            stride = self._stride * factor
            groups = groupby(points, lambda point: -(-point.step // stride))
            points = [_Point.merge(list(group)) for _, group in groups]
        curve: dict[str, Any] = {
            "name": name,
            "missing": self._num_missing[name],
            "steps": [point.step for point in points],
            "values": [_rounded(p.total / p.num_values) if p.num_values else None for p in points],
        }
        # A mean would hide a spike.
        if any(point.num_values > 1 for point in points):
            curve["lows"] = [_rounded(p.low) if p.num_values else None for p in points]
            curve["highs"] = [_rounded(p.high) if p.num_values else None for p in points]
        return curve


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")
