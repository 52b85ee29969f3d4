"""One entry of the `rewards` section of a config."""

import json
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from thinkrl.config.user_code import UserCodeConfig
from thinkrl.data.records import Task
from thinkrl.registry import REWARD_REGISTRY
from thinkrl.rewards.base import Reward
from thinkrl.rewards.function import FunctionReward, is_factory
from thinkrl.utils.errors import InputError
from thinkrl.utils.imports import construct


class RewardConfig(UserCodeConfig):
    """One entry of `rewards`. Other keys go to the reward, and a bare name needs no braces."""

    name: str | Callable[..., Any] | Reward
    """A registered name, `FILE.py:FUNCTION`, or from Python the function itself."""
    weight: float = 1.0
    """Its factor in the sum."""
    label: str | None = None
    """Its name in the logs. By default, the function's."""
    only: dict[str, Any] = Field(default_factory=dict)
    """Score just the rows with these values, such as `{task: math}`, and abstain on the others."""
    rehearse: bool = True
    """Call a function on a made-up completion before the model loads, in case it always raises."""

    @property
    def default_label(self) -> str:
        """The last part of the name. An object may have a `__name__` of its own, as in TRL."""
        name: str = getattr(self.name, "__name__", self.import_path)
        return name.rpartition(":")[2].rpartition(".")[2].strip("<>")

    def applies_to(self, task: Task) -> bool:
        """Whether the task's row has the values in `only`."""
        return all(_matches(task.row.columns.get(name), value) for name, value in self.only.items())

    def build(self, num_steps: int = 0) -> Reward:
        """Import the reward, and give it its options. A function may ask for the run's length."""

        def wrap(function: Any, options: dict[str, Any]) -> Reward:
            if is_factory(function, options):
                function, options = construct(function, options, RewardConfig.model_fields), {}
                if not callable(function):
                    raise InputError("it neither takes a 'completion' nor returns a function.")
            return FunctionReward(function, options, num_steps, self.deadline)

        return self._instantiate(REWARD_REGISTRY, Reward, wrap)


def _matches(cell: Any, wanted: Any) -> bool:
    """A CSV file has text where JSON and YAML have a number or a truth value."""
    if isinstance(cell, str) and isinstance(wanted, int | float):
        try:
            cell = json.loads(cell.lower())
        except (ValueError, RecursionError):
            return False
    return bool(cell == wanted)


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


AnyRewards = Annotated[tuple[RewardConfig, ...], BeforeValidator(_as_list)]
"""The `rewards` section. One reward needs no list."""
Rewards = Annotated[tuple[RewardConfig, ...], Field(min_length=1), BeforeValidator(_as_list)]
"""The same, where there must be one."""
