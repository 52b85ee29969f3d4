"""The generated tasks of reasoning-gym (arXiv 2505.24760) as rows."""

import json
from typing import Any

from thinkrl.utils.errors import InputError, first_line, suggest
from thinkrl.utils.imports import require_extra

_INSTRUCTION = "End with your final answer between <answer> and </answer>."


def reasoning_gym(
    split: str, /, *, task: str, size: int = 1000, seed: int = 0, **settings: Any
) -> list[dict[str, Any]]:
    """Problems of one reasoning-gym task, for the `reasoning_gym` reward.

    Args:
        split: "train" for the first `size` problems, or "eval" for those of the next `size` that
            ask another question.
        task: Its name there, such as `countdown`.
        size: The number of problems.
        seed: Chooses them.
        **settings: The task's own, such as its difficulty.
    """
    require_extra("reasoning_gym", extra="reasoning-gym")
    from reasoning_gym.factory import DATASETS, create_dataset

    if task not in DATASETS:
        raise InputError(f"reasoning-gym has no task '{task}'. {suggest(task, DATASETS)}")
    try:
        arguments = {"name": task, "size": 2 * size, "seed": seed, **settings}
        problems = create_dataset(**arguments)
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(f"The options of {task} were refused: {first_line(error)}") from error
    chosen = {index: problems[index] for index in range(size)}
    if split == "eval":
        trained_on = {problem["question"] for problem in chosen.values()}
        later = ((index, problems[index]) for index in range(size, 2 * size))
        chosen = {index: p for index, p in later if p["question"] not in trained_on}
    return [
        {
            "prompt": f"{problem['question'].strip()}\n\n{_INSTRUCTION}",
            "answer": problem["answer"],
            # A scorer needs the whole problem, which is not always JSON, so it is made again.
            "gym_problem": json.dumps({"arguments": arguments, "index": index}),
        }
        for index, problem in chosen.items()
    ]
