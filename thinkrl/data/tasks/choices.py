"""A generated task with two right answers, which a model must not mix."""

from typing import Any

from thinkrl.utils.seeding import derive_seed

_NUM_ROWS = {"train": 20_000, "eval": 1_000}
_EVAL_ONE_IN = 11
_NUMBERS = range(10_000, 100_000)


def either_number(split: str) -> list[dict[str, Any]]:
    """Prompts such as "48210/93756=", to which either number is a right `answer`.

    The `completion` to imitate is one of the two, at random. A number belongs to one split.
    """
    numbers = [str(n) for n in _NUMBERS if (n % _EVAL_ONE_IN == 0) == (split == "eval")]
    rows = []
    for row in range(_NUM_ROWS[split]):
        rest, first = divmod(derive_seed("either", row), len(numbers))
        rest, second = divmod(rest, len(numbers))
        pair = [numbers[first], numbers[second]]
        rows.append(
            {"prompt": f"{pair[0]}/{pair[1]}=", "completion": pair[rest % 2], "answer": pair}
        )
    return rows
