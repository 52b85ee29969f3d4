"""The `model.looped` section of a config."""

from typing import Any, Literal

from pydantic import PositiveInt, field_validator

from thinkrl.config.settings import Settings

ExitRule = Literal["last", "weighted"] | float


class LoopedConfig(Settings):
    """How a looped model runs. A key that is left out has the checkpoint's value."""

    depth: PositiveInt | None = None
    """How many times the layers run."""
    exit: ExitRule | None = None
    """What a token is predicted from: the `last` loop, all loops `weighted` by the exit
    distribution, or the first loop by which that distribution adds up to this number."""

    @field_validator("exit", mode="before")
    @classmethod
    def _is_a_rule(cls, rule: Any) -> Any:
        if rule not in (None, "last", "weighted") and not (type(rule) is float and 0 < rule < 1):
            raise ValueError(f"it is last, weighted or a threshold between 0 and 1, not {rule!r}.")
        return rule
