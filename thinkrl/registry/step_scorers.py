"""The step scorers that `step_scorer.name` can choose."""

from thinkrl.registry.base import Registry

STEP_SCORER_REGISTRY = Registry(
    "step_scorer",
    {
        "equations": "thinkrl.reasoning.equations:equations",
        "http": "thinkrl.rewards.steps.remote:HttpStepScorer",
        "judge": "thinkrl.rewards.steps.judge:JudgeStepScorer",
        "prm": "thinkrl.rewards.steps.prm:PRMStepScorer",
    },
)
