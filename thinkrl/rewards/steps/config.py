"""The `step_scorer` section of a config."""

import inspect
from collections.abc import Callable
from typing import Any

from pydantic import ConfigDict, field_serializer, model_validator

from thinkrl.registry import STEP_SCORER_REGISTRY
from thinkrl.rewards.steps.base import StepScorer
from thinkrl.rewards.steps.function import FunctionStepScorer
from thinkrl.utils.errors import InputError
from thinkrl.utils.imports import construct
from thinkrl.utils.settings import Settings


class StepScorerConfig(Settings):
    """What rates steps. Other keys go to the scorer, and a bare name needs no braces."""

    model_config = ConfigDict(extra="allow", arbitrary_types_allowed=True)

    name: str | Callable[..., Any] | StepScorer
    """A registered name, `FILE.py:FUNCTION`, or from Python the function itself."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str | StepScorer) or callable(value) else value

    @field_serializer("name")
    def _as_import_path(self, name: Any, info: Any) -> Any:
        if isinstance(name, str) or info.mode != "json":
            return name
        named = getattr(name, "func", name)
        named = named if hasattr(named, "__qualname__") else type(named)
        return f"{named.__module__}:{named.__qualname__}"

    def build(self) -> StepScorer:
        """Import the scorer, and give it its options. No weights load until it scores."""
        try:
            return self._build()
        except InputError as error:
            name = self.model_dump(mode="json", include={"name"})["name"]
            raise InputError(f"step_scorer '{name}': {error}") from error

    def _build(self) -> StepScorer:
        target = STEP_SCORER_REGISTRY[self.name] if isinstance(self.name, str) else self.name
        options = self.model_extra or {}
        if inspect.isclass(target):
            target, options = construct(target, options), {}
        if isinstance(target, StepScorer):
            if options:
                raise InputError(f"it is built already, so it cannot take {', '.join(options)}.")
            return target
        if not callable(target):
            raise InputError(f"it is a {type(target).__name__}, not a function.")
        return FunctionStepScorer(target, options)
