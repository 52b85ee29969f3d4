"""The `rollout.agent` section of a config."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_serializer, model_validator

from thinkrl.config.user_code import UserCodeConfig
from thinkrl.utils.deadlines import DEFAULT_DEADLINE

_MOST_FUNCTIONS, _PROGRAMS_PER_CORE = 256, 4


class AgentConfig(UserCodeConfig):
    """Names an agent. Other keys go to its function, and a bare name needs no braces."""

    name: str | Callable[..., Any] | None = None
    """`FILE.py:FUNCTION`, sync or async, or from Python the function itself."""
    command: tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...] = ()
    """In place of a function, a program and its arguments. No shell reads them."""
    deadline: PositiveFloat = DEFAULT_DEADLINE
    """The most seconds that the agent may take for one episode, besides its waits for the model."""
    max_concurrent: PositiveInt | None = None
    """The most episodes under way at a time. By default 256, or 4 programs for each core."""

    @field_serializer("name")
    def _serialize_name(self, name: Any, info: Any) -> Any:
        return self.import_path if name is not None and info.mode == "json" else name

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.name is None) == (not self.command):
            raise ValueError("name either a function, as FILE.py:FUNCTION, or a command: [...].")
        for key in (self.model_extra or {}) if self.command else ():
            raise ValueError(f"a command has no option '{key}'. Add it to the program's arguments.")
        return self

    @property
    def limit(self) -> int:
        """`max_concurrent`, or its default.

        :meta private:
        """
        usual = _PROGRAMS_PER_CORE * (os.cpu_count() or 1) if self.command else _MOST_FUNCTIONS
        return self.max_concurrent or usual
