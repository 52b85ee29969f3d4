"""The rewards that an entry of `rewards` can name."""

from thinkrl.registry.base import Registry

REWARD_REGISTRY = Registry(
    "reward",
    {
        "code": "thinkrl.rewards.code.reward:CodeReward",
        "environment": "thinkrl.rewards.environment:EnvironmentReward",
        "exact_match": "thinkrl.rewards.matching:ExactMatchReward",
        "format": "thinkrl.rewards.shape:FormatReward",
        "http": "thinkrl.rewards.remote:HttpReward",
        "judge": "thinkrl.rewards.judging.scorers:JudgeReward",
        "length": "thinkrl.rewards.shape:LengthReward",
        "math": "thinkrl.rewards.math.reward:MathReward",
        "multiple_choice": "thinkrl.rewards.matching:MultipleChoiceReward",
        "reasoning_gym": "thinkrl.rewards.gym:ReasoningGymReward",
        "regex": "thinkrl.rewards.matching:RegexReward",
        "reward_model": "thinkrl.rewards.reward_model:RewardModelReward",
        "rubric": "thinkrl.rewards.judging.scorers:RubricReward",
        "speedup": "thinkrl.rewards.code.speedup:SpeedupReward",
    },
)
