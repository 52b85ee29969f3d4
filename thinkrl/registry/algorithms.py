"""The algorithms that `algorithm.name` can choose."""

from thinkrl.registry.base import Registry

ALGORITHM_REGISTRY = Registry(
    "algorithm",
    {
        "grpo": "thinkrl.algorithms.grpo:GRPO",
    },
)
