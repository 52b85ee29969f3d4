"""A generated task that a very small model can learn in minutes."""

from typing import Any

from thinkrl.utils.seeding import derive_seed

_EVAL_ONE_IN = 10
_NUM_SUMS = 250


def arithmetic(split: str) -> list[dict[str, Any]]:
    """Sums of two numbers below 200, such as "What is 120 + 15?".

    A pair of numbers belongs to one split, so no held-out problem is trained on, not even with
    its operands swapped.

    Args:
        split: "train" or "eval".
    """
    rows = [
        {"prompt": f"What is {large} + {small}?", "answer": str(large + small)}
        for large in range(10, 200)
        for small in range(2, min(large, 50))
        if (derive_seed("split", large, small) % _EVAL_ONE_IN == 0) == (split == "eval")
    ]
    # Mixed, so that the first rows are a fair sample.
    return sorted(rows, key=lambda row: derive_seed(row["prompt"]))


def arithmetic_pairs(split: str) -> list[dict[str, Any]]:
    """The same sums with a right answer as `chosen`, and another number as `rejected`.

    Args:
        split: "train" or "eval".
    """
    rows = []
    for row in arithmetic(split):
        total, question = int(row["answer"]), row["prompt"].removeprefix("What is ").rstrip("?")
        wrong = (total + 1 + derive_seed("miss", question) % (_NUM_SUMS - 1)) % _NUM_SUMS
        answers = {"chosen": f"{question} = {total}.", "rejected": f"{question} = {wrong}."}
        rows.append(row | answers)
    return rows
