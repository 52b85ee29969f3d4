"""One entry of the `rewards` section of a config."""

import inspect
from collections.abc import Callable
from typing import Any

from pydantic import ConfigDict, Field, field_serializer, model_validator

from thinkrl.data.records import Task
from thinkrl.registry import REWARD_REGISTRY
from thinkrl.rewards.base import Reward
from thinkrl.rewards.function import FunctionReward
from thinkrl.utils.errors import InputError
from thinkrl.utils.imports import construct
from thinkrl.utils.settings import Settings


class RewardConfig(Settings):
    """One entry of `rewards`. Other keys go to the reward, and a bare name needs no braces."""

    model_config = ConfigDict(extra="allow", arbitrary_types_allowed=True)

    name: str | Callable[..., Any] | Reward
    """A registered name, `FILE.py:FUNCTION`, or from Python the function itself."""
    weight: float = 1.0
    """Its factor in the sum."""
    label: str | None = None
    """Its name in the logs. By default, the function's."""
    only: dict[str, Any] = Field(default_factory=dict)
    """Score just the rows with these values, such as `{task: math}`, and abstain on the others."""
    rehearse: bool = True
    """Call a function on a made-up answer before the model loads, to see if it always raises."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str | Reward) or callable(value) else value

    @field_serializer("name")
    def _as_import_path(self, name: Any, info: Any) -> Any:
        if isinstance(name, str) or info.mode != "json":
            return name
        named = getattr(name, "func", name)
        named = named if hasattr(named, "__qualname__") else type(named)
        return f"{named.__module__}:{named.__qualname__}"

    @property
    def default_label(self) -> str:
        """The last part of the name."""
        path: str = self.model_dump(mode="json", include={"name"})["name"]
        return path.rpartition(":")[2].rpartition(".")[2].strip("<>")

    def applies_to(self, task: Task) -> bool:
        """Whether the task's row has the values in `only`."""
        return all(task.row.columns.get(name) == value for name, value in self.only.items())

    def build(self, num_steps: int = 0) -> Reward:
        """Import the reward, and give it its options. A function may ask for the run's length."""
        target = REWARD_REGISTRY[self.name] if isinstance(self.name, str) else self.name
        options = self.model_extra or {}
        if inspect.isclass(target):
            target, options = construct(target, options, RewardConfig.model_fields), {}
        if isinstance(target, Reward):
            if options:
                raise InputError(f"it is built already, so it cannot take {', '.join(options)}.")
            return target
        if not callable(target):
            raise InputError(f"it is a {type(target).__name__}, not a function.")
        return FunctionReward(target, options, num_steps)
