"""The generated data sets behind `builtin:NAME`. Each maps "train" or "eval" to its rows."""

from thinkrl.registry.base import Registry

TASK_REGISTRY = Registry(
    "task",
    {
        "arithmetic": "thinkrl.data.arithmetic:arithmetic",
        "arithmetic_pairs": "thinkrl.data.arithmetic:arithmetic_pairs",
        "game24": "thinkrl.data.game24:game24",
        "labelled_steps": "thinkrl.data.arithmetic:labelled_steps",
        "running_sums": "thinkrl.data.arithmetic:running_sums",
        "either_number": "thinkrl.data.choices:either_number",
        "shapes": "thinkrl.data.shapes:shapes",
        "sorting": "thinkrl.data.sorting:sorting",
        "reasoning_gym": "thinkrl.data.gym:reasoning_gym",
    },
)
