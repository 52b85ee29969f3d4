"""The generated data sets behind `builtin:NAME`. Each maps "train" or "eval" to its rows."""

from thinkrl.registry.base import Registry

TASK_REGISTRY = Registry(
    "task",
    {
        "arithmetic": "thinkrl.data.tasks.arithmetic:arithmetic",
        "arithmetic_pairs": "thinkrl.data.tasks.arithmetic:arithmetic_pairs",
        "game24": "thinkrl.data.tasks.game24:game24",
        "labelled_steps": "thinkrl.data.tasks.arithmetic:labelled_steps",
        "running_sums": "thinkrl.data.tasks.arithmetic:running_sums",
        "either_number": "thinkrl.data.tasks.choices:either_number",
        "shapes": "thinkrl.data.tasks.shapes:shapes",
        "sorting": "thinkrl.data.tasks.sorting:sorting",
        "reasoning_gym": "thinkrl.data.tasks.gym:reasoning_gym",
    },
)
