"""The rewards that an entry of `rewards` can name."""

from thinkrl.registry.base import Registry

REWARD_REGISTRY = Registry(
    "reward",
    {
        "math": "thinkrl.rewards.math:MathReward",
        "reward_model": "thinkrl.rewards.reward_model:RewardModelReward",
    },
)
