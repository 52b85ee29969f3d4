"""The Game of 24, as in Tree of Thoughts (arXiv 2305.10601)."""

import re
from fractions import Fraction
from typing import NamedTuple

from thinkrl.data.records import Task
from thinkrl.data.tasks.game24 import OPERATIONS, TARGET
from thinkrl.reasoning.problem import Problem, Steps
from thinkrl.utils.errors import InputError

_NUMBER = r"(-?\d{1,9}(?:/[1-9]\d{0,8}|\.\d{1,9})?)"
_MOVE = re.compile(rf"{_NUMBER} ?([-+*/]) ?{_NUMBER} ?= ?{_NUMBER}(?!\d)")
_SIGNS = str.maketrans({"\u00d7": "*", "x": "*", "\u00f7": "/", "\u2212": "-"})


class _Term(NamedTuple):
    value: Fraction
    expression: str


class Game24(Problem):
    """Make 24 of a row's `numbers`. A step such as `13 - 9 = 4` replaces two numbers with one.

    A step is legal if its numbers are left, its arithmetic is exact, and the last one gives 24.
    """

    def check(self, task: Task) -> None:
        """Check that the row has its numbers."""
        if len(_numbers(task)) < 2:
            raise InputError(
                f"{task.row.place}: game24 needs whole numbers, such as 4 9 10 13, in a column "
                "'numbers' or as the prompt."
            )

    def answer(self, task: Task, steps: Steps) -> str | None:
        """Return the expression that the steps build."""
        left = _apply_steps(task, steps)
        return left[0].expression[1:-1] if left and len(left) == 1 else None

    def is_correct(self, task: Task, steps: Steps) -> bool:
        return self.state(task, steps) == (TARGET,)

    def is_legal(self, task: Task, steps: Steps) -> bool:
        return len(self.state(task, steps)) > 1 or self.is_correct(task, steps)

    def is_final(self, task: Task, steps: Steps) -> bool:
        return len(self.state(task, steps)) == 1

    def state(self, task: Task, steps: Steps) -> tuple[Fraction, ...]:
        """Return the numbers that are left, in order; none after an illegal step."""
        return tuple(sorted(term.value for term in _apply_steps(task, steps) or ()))

    def describe(self, task: Task, steps: Steps) -> str:
        return f"Numbers: {' '.join(map(str, self.state(task, steps)))}"

    def propose_prompt(self, task: Task, steps: Steps) -> str:
        return (
            "Combine two of the numbers with +, -, * or /. Write one way per line.\n"
            "Numbers: 2 3 7\n2 + 3 = 5\n7 - 2 = 5\n3 * 7 = 21\n2 * 7 = 14\n\n"
            f"{self.describe(task, steps)}"
        )

    def value_prompt(self, task: Task, steps: Steps) -> str:
        return (
            "Can the numbers make 24 with +, -, * and /? End with sure, likely or impossible.\n"
            "Numbers: 3 8\n3 * 8 = 24, so: sure\n"
            "Numbers: 1 2\nThey are too small, so: impossible\n\n"
            f"{self.describe(task, steps)}"
        )


def _numbers(task: Task) -> list[int]:
    given = str(task.row.columns.get("numbers") or task.row.columns["prompt"])
    is_list = re.fullmatch(r"[\[\]\d\s,]+", given)
    return [int(number) for number in re.findall(r"\d{1,9}", given)] if is_list else []


def _apply_steps(task: Task, steps: Steps) -> list[_Term] | None:
    left = [_Term(Fraction(number), str(number)) for number in _numbers(task)]
    for step in steps:
        move = _MOVE.search(step.translate(_SIGNS))
        if move is None:
            return None
        operands = []
        for text in (move[1], move[3]):
            term = next((term for term in left if term.value == Fraction(text)), None)
            if term is None:
                return None
            left.remove(term)
            operands.append(term)
        first, second = operands
        is_defined = second.value or move[2] != "/"
        if not is_defined or OPERATIONS[move[2]](first.value, second.value) != Fraction(move[4]):
            return None
        left.append(_Term(Fraction(move[4]), f"({first.expression} {move[2]} {second.expression})"))
    return left
