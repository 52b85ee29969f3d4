"""A generated task that a very small model can learn in minutes."""

from typing import Any

from thinkrl.data.tasks.splitting import belongs_to
from thinkrl.utils.seeding import derive_seed

_NUM_SUMS = 250


def arithmetic(split: str) -> list[dict[str, Any]]:
    """Sums of two numbers below 200, such as "What is 120 + 15?".

    A pair of numbers belongs to one split, so no held-out problem is trained on, not even with
    its operands swapped.
    """
    rows = [
        {"prompt": f"What is {large} + {small}?", "answer": str(large + small)}
        for large in range(10, 200)
        for small in range(2, min(large, 50))
        if belongs_to(split, large, small)
    ]
    # Mixed, so that the first rows are a fair sample.
    return sorted(rows, key=lambda row: derive_seed(row["prompt"]))


def arithmetic_pairs(split: str) -> list[dict[str, Any]]:
    """The same sums with a correct completion as `chosen`, and another number as `rejected`."""
    rows = []
    for row in arithmetic(split):
        total, question = int(row["answer"]), row["prompt"].removeprefix("What is ").rstrip("?")
        wrong = (total + 1 + derive_seed("miss", question) % (_NUM_SUMS - 1)) % _NUM_SUMS
        completions = {"chosen": f"{question} = {total}.", "rejected": f"{question} = {wrong}."}
        rows.append(row | completions)
    return rows


def running_sums(split: str, *, terms: int = 4, largest: int = 20) -> list[dict[str, Any]]:
    """Sums of several numbers, with a `solution` of one addition to a line.

    A set of numbers belongs to one split, in whatever order it is asked.

    Args:
        split: "train" or "eval".
        terms: How many numbers.
        largest: The largest of them.
    """
    rows = {}
    for numbers in _draw_terms(split, terms, largest):
        prompt = f"What is {' + '.join(map(str, numbers))}?"
        solution = "\n".join(_additions(numbers))
        rows[prompt] = {"prompt": prompt, "answer": str(sum(numbers)), "solution": solution}
    return list(rows.values())


def labelled_steps(split: str) -> list[dict[str, Any]]:
    """The running sums, each solved correctly, and again with a mistake at its `first_error`."""
    rows = []
    for numbers in _draw_terms(split, 4, 20):
        prompt = f"What is {' + '.join(map(str, numbers))}?"
        for mistake in (None, derive_seed("slip", prompt) % (len(numbers) - 1)):
            steps = _additions(numbers, mistake)
            rows.append({"prompt": prompt, "steps": steps, "first_error": mistake})
    return rows


def _draw_terms(split: str, count: int, largest: int) -> list[list[int]]:
    drawn = ([1 + derive_seed(row, i) % largest for i in range(count)] for row in range(4000))
    return [numbers for numbers in drawn if belongs_to(split, *sorted(numbers))]


def _additions(numbers: list[int], mistake: int | None = None) -> list[str]:
    total, steps = numbers[0], []
    for index, number in enumerate(numbers[1:]):
        result = total + number + (index == mistake) * (1 + derive_seed("by", *numbers) % 60)
        steps.append(f"{total} + {number} = {result}")
        total = result
    return steps
