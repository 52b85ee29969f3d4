"""The `step_scorer` section of a config."""

from collections.abc import Callable
from functools import partial
from typing import Any

from thinkrl.config.user_code import UserCodeConfig
from thinkrl.registry import STEP_SCORER_REGISTRY
from thinkrl.rewards.steps.base import StepScorer
from thinkrl.rewards.steps.function import FunctionStepScorer
from thinkrl.rewards.steps.guarded import GuardedStepScorer
from thinkrl.utils.errors import blaming


class StepScorerConfig(UserCodeConfig):
    """What rates steps. Other keys go to the scorer, and a bare name needs no braces."""

    name: str | Callable[..., Any] | StepScorer
    """A registered name, `FILE.py:FUNCTION`, or from Python the function itself."""

    def build(self) -> StepScorer:
        """Import the scorer, and give it its options. No weights load until it scores."""
        wrap = partial(FunctionStepScorer, deadline=self.deadline)
        with blaming(f"step_scorer '{self.import_path}'"):
            scorer: StepScorer = self._instantiate(STEP_SCORER_REGISTRY, StepScorer, wrap)
        # A function's calls each have a deadline of their own.
        if isinstance(scorer, FunctionStepScorer) or self.deadline_of(scorer) is None:
            return scorer
        return GuardedStepScorer(scorer, self.deadline)
