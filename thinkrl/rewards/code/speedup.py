"""The `speedup` reward: how much faster than a baseline is the completion's program?"""

import ast
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from pydantic import FiniteFloat, PositiveInt, validate_call

from thinkrl.data.records import Episode, Task
from thinkrl.rewards.base import Failure, Reward, Verdict
from thinkrl.rewards.code.program import Program, parse
from thinkrl.rewards.code.runner import CodeOutcome, CodeRunner, program_for
from thinkrl.rewards.code.tests import Tests
from thinkrl.utils.errors import InputError


class _Race(NamedTuple):
    program: Program | None
    baseline: Program
    tests: Tests
    is_unchanged: bool


class SpeedupReward(Reward):
    """The baseline's CPU time divided by the program's if it passes the tests, and otherwise 0.

    The two take turns: one round to warm up, then `repeats` rounds, whose median ratio counts.
    A program that differs from the baseline only in comments and layout gets exactly 1.
    CodeDllm's formula is `compile_bonus=0.1, correct_bonus=0.2`.

    Args:
        baseline_column: The column of the program to beat.
        column: The column of the tests, as for the `code` reward.
        repeats: Measured rounds.
        compile_bonus: Added for a program that compiles.
        correct_bonus: Added for a program that passes.
        max_concurrent: Programs to run at once. By default, one on each core.
        sandbox: The limits, as keys of `SandboxConfig`. Here `processes` is 1 by default, because
            a program can keep the time of its children from being counted.
    """

    @validate_call
    def __init__(
        self,
        *,
        baseline_column: str = "baseline",
        column: str | None = None,
        repeats: PositiveInt = 5,
        compile_bonus: FiniteFloat = 0.0,
        correct_bonus: FiniteFloat = 0.0,
        max_concurrent: PositiveInt | None = None,
        sandbox: Mapping[str, Any] | None = None,
    ) -> None:
        self._baseline_column = baseline_column
        self._repeats = repeats
        self._compile_bonus = compile_bonus
        self._correct_bonus = correct_bonus
        self._runner = CodeRunner(column, max_concurrent, {"processes": 1, **(sandbox or {})})

    def check(self, task: Task) -> None:
        """Check that the row has usable tests, and a baseline that compiles."""
        self._baseline(task, self._runner.tests(task))

    def score(self, episodes: Sequence[Episode]) -> list[Verdict | Failure]:
        return self._runner.score(episodes, self._prepare, self._run)

    def _baseline(self, task: Task, tests: Tests) -> Program:
        name, columns = self._baseline_column, task.row.columns
        if name not in columns:
            raise InputError(
                f"it needs a column '{name}', but the row has only: {', '.join(columns)}. "
                "Name yours with the reward's `baseline_column`."
            )
        baseline = program_for(tests, columns[name]) if isinstance(columns[name], str) else None
        if baseline is None:
            raise InputError(f"'{name}' holds no program that compiles. Repair or remove the row.")
        return baseline

    def _prepare(self, episode: Episode) -> _Race:
        tests = self._runner.tests(episode.task)
        baseline = self._baseline(episode.task, tests)
        program = program_for(tests, episode.reply)
        return _Race(program, baseline, tests, _shape(program) == _shape(baseline))

    def _run(self, race: _Race) -> Verdict:
        ratios = []
        for _ in range(1 if race.is_unchanged else 1 + self._repeats):
            baseline = self._runner.grade(race.baseline, race.tests)
            if baseline.outcome is not CodeOutcome.CORRECT:
                raise InputError(
                    f"the baseline does not pass its own tests ({baseline.outcome}). Repair or "
                    "remove the row, or raise the limits under `sandbox`."
                )
            grade = self._runner.grade(race.program, race.tests)
            if grade.outcome is not CodeOutcome.CORRECT:
                return Verdict(0.0 if race.program is None else self._compile_bonus, grade.outcome)
            # A machine's speed drifts, so only neighbouring runs are compared.
            ratios.append(baseline.cpu_seconds / grade.cpu_seconds)
        speedup = 1.0 if race.is_unchanged else median(ratios[1:])
        return Verdict(self._compile_bonus + self._correct_bonus + speedup, CodeOutcome.CORRECT)


def _shape(program: Program | None) -> str | None:
    if program is None:
        return None
    try:
        return ast.dump(parse(program.source))
    except (RecursionError, ValueError):  # Too deep, or an integer too long, to write out.
        return program.source
