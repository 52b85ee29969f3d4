"""Generated puzzles for the Game of 24."""

import operator
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from itertools import combinations_with_replacement, permutations
from typing import Any

from thinkrl.utils.seeding import derive_seed

TARGET = Fraction(24)
OPERATIONS: dict[str, Callable[[Fraction, Fraction], Fraction]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}


def game24(split: str) -> list[dict[str, Any]]:
    """Four numbers from 1 to 13 that can make 24, for the `game24` kind of problem."""
    hands = sorted(combinations_with_replacement(range(1, 14), 4), key=lambda h: derive_seed(*h))
    hands = hands[:180] if split == "eval" else hands[180:]
    listed = (" ".join(map(str, h)) for h in hands if can_reach_target(tuple(map(Fraction, h))))
    rule = "Use each once, with +, -, * and /. Write one step per line, such as 3 + 5 = 8."
    return [{"prompt": f"Make 24 from {text}. {rule}", "numbers": text} for text in listed]


@cache
def can_reach_target(numbers: tuple[Fraction, ...]) -> bool:
    """Return whether the numbers, each used once, can make 24."""
    if len(numbers) < 2:
        return numbers == (TARGET,)
    for i, j in permutations(range(len(numbers)), 2):
        rest = [number for k, number in enumerate(numbers) if k not in (i, j)]
        for sign, operation in OPERATIONS.items():
            if numbers[j] or sign != "/":
                after = sorted([*rest, operation(numbers[i], numbers[j])])
                if can_reach_target(tuple(after)):
                    return True
    return False
