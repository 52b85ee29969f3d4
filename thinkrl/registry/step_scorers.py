"""The step scorers that `step_scorer.name` can choose."""

from thinkrl.registry.base import Registry

STEP_SCORER_REGISTRY = Registry(
    "step_scorer",
    {
        "equations": "thinkrl.reasoning.equations:equations",
        "http": "thinkrl.rewards.remote:HttpStepScorer",
        "judge": "thinkrl.rewards.judging.scorers:JudgeStepScorer",
        "prm": "thinkrl.rewards.steps.prm:PRMStepScorer",
    },
)
