"""Choosing the completions that the page shows."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from thinkrl.diagnostics.report.logs import Log
from thinkrl.diagnostics.report.truncation import fit
from thinkrl.utils.pages import encode

_MAX_STEPS = 100
_MIN_STEPS = 8
_MIN_BYTES_PER_STEP = 8000
_SHORT_COMPLETION = 1000
_FIELDS = ("reward", "status", "out_of_turns", "rewards", "outcomes", "failures", "notes")


def choose_samples(log: Log, num_bytes: int, notable: Iterable[int] = ()) -> dict[str, Any]:
    """Return evenly spaced steps of a log of samples, each with as many groups as fit.

    Args:
        log: `samples.jsonl` or `eval_samples.jsonl`.
        num_bytes: The room on the page.
        notable: Steps to include besides the first and the last.
    """
    first, last = log.step_from(0), log.last_step()
    if first is None or last is None:
        return {"steps": [], "has_every_step": True}
    most = max(min(num_bytes // _MIN_BYTES_PER_STEP, _MAX_STEPS), 2)
    step_size = max(len(log.span(first)), len(log.span(last)), 1)
    count = min(max(num_bytes // step_size, _MIN_STEPS), most)
    if log.size <= num_bytes and last - first < _MAX_STEPS:
        count = max(last - first + 1, 2)
    wanted = {first + (last - first) * index // (count - 1) for index in range(count)}
    spans: dict[int, range] = {}
    step: int | None = -1
    for target in sorted(wanted.union(notable)):
        if step is not None and target > step and (step := log.step_from(target)) is not None:
            spans[step] = log.span(step)
    steps: list[dict[str, Any]] = []
    for step, span in spans.items():
        groups, is_whole = _groups(log, span, num_bytes // (len(spans) - len(steps)))
        steps.append({"step": step, "groups": groups, "is_whole": is_whole})
        num_bytes -= len(encode(steps[-1]))
    num_spanned = sum(map(len, spans.values()))
    return {"steps": steps, "has_every_step": num_spanned == log.span(last).stop}


def _groups(log: Log, span: range, room: int) -> tuple[list[dict[str, Any]], bool]:
    """Return a step's first groups, and whether that is all of it. Only the first may be cut."""
    groups: list[dict[str, Any]] = []
    limit = room // 4
    for number, lines in groupby(log.lines(span), lambda line: line.get("group")):
        group: dict[str, Any] = {"number": fit(number, 32), "completions": []}
        for line in lines:
            if not group["completions"]:
                group["prompt"] = fit(line.get("prompt"), limit)
                if "columns" in line:
                    group["columns"] = fit(line["columns"], limit // 2)
                room -= len(encode(group)) + 1
            fields = (*_FIELDS, "turns" if "turns" in line else "completion")
            completion = {name: line[name] for name in fields if name in line}
            if (size := len(encode(completion))) > min(limit, _SHORT_COMPLETION):
                size = len(encode(completion := fit(completion, limit)))
            room -= size + 1
            if room < 0:
                return groups or [group | {"is_cut": True}], False
            group["completions"].append(completion)
        groups.append(group)
    return groups, True
