"""The generated data sets behind `builtin:NAME`. Each maps "train" or "eval" to its rows."""

from thinkrl.registry.base import Registry

TASK_REGISTRY = Registry(
    "task",
    {
        "arithmetic": "thinkrl.data.arithmetic:arithmetic",
        "arithmetic_pairs": "thinkrl.data.arithmetic:arithmetic_pairs",
        "reasoning_gym": "thinkrl.data.gym:reasoning_gym",
    },
)
