"""The `step_scorer` section of a config."""

from collections.abc import Callable
from typing import Any

from thinkrl.registry import STEP_SCORER_REGISTRY
from thinkrl.rewards.steps.base import StepScorer
from thinkrl.rewards.steps.function import FunctionStepScorer
from thinkrl.utils.components import ComponentConfig
from thinkrl.utils.errors import blaming


class StepScorerConfig(ComponentConfig):
    """What rates steps. Other keys go to the scorer, and a bare name needs no braces."""

    name: str | Callable[..., Any] | StepScorer
    """A registered name, `FILE.py:FUNCTION`, or from Python the function itself."""

    def build(self) -> StepScorer:
        """Import the scorer, and give it its options. No weights load until it scores."""
        with blaming(f"step_scorer '{self.import_path}'"):
            return self._instantiate(STEP_SCORER_REGISTRY, StepScorer, FunctionStepScorer)
