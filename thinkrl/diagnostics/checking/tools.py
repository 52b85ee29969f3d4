"""Judging the calls of tools in the sampled episodes."""

from collections.abc import Iterator, Sequence

from thinkrl.data.records import Episode
from thinkrl.diagnostics.checking.result import Item
from thinkrl.diagnostics.symptoms import MOST
from thinkrl.rollouts.metrics import errors_by_tool


def judge_tools(episodes: Sequence[Episode]) -> Iterator[Item]:
    """Yield how often each tool raised, if the environment has tools."""
    lines, is_failing = [], False
    for name, calls in errors_by_tool(episodes).items():
        errors = [error for error in calls if error is not None]
        first = f", first with {errors[0]}" if errors else ""
        counted = f"raised in {len(errors)} of {len(calls)} calls{first}"
        lines.append(f"'{name}' {counted if calls else 'was not called'}.")
        is_failing |= len(errors) > MOST * len(calls)
    if is_failing:
        lines.append("The model reads the error in place of a result. Fix the tool.")
    if lines:
        yield Item("tools", "warning" if is_failing else "ok", "\n".join(lines))
