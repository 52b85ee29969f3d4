"""What an environment offers, and the `rollout.environment` section that names one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from thinkrl.config.user_code import UserCodeConfig
from thinkrl.data.records import Message
from thinkrl.registry import ENVIRONMENT_REGISTRY
from thinkrl.registry.base import find_subclass
from thinkrl.utils.awaiting import result_of
from thinkrl.utils.deadlines import USER_ERRORS, DeadlineError, call_within
from thinkrl.utils.errors import InputError, blaming, describe_exception
from thinkrl.utils.imports import construct


@dataclass(frozen=True)
class Step:
    """An environment's response to one turn of the model.

    Attributes:
        observation: What the model reads next: the text of a user message, or messages. None ends
            the episode.
        reward: Added to the episode's `environment` reward.
    """

    observation: str | Sequence[Message] | None = None
    reward: float | None = None


class Environment(ABC):
    """Responds to the model's turns. Each episode gets a new one, with the config's options.

    `reset`, `step` and `close` may be `async`. Several episodes are stepped at a time, and each
    instance is built, stepped and closed on one thread of its own. If a method raises, exits or
    misses the deadline, its episode has failed and gets no score.
    """

    @property
    def tools(self) -> Sequence[Mapping[str, Any]]:
        """The JSON schemas of the functions that the model may call."""
        return ()

    def reset(self, row: Mapping[str, Any], seed: int) -> str | None:  # noqa: B027
        """Start an episode, and return any text to add to the row's prompt.

        Args:
            row: The row's columns.
            seed: The same for all the episodes of a group, which are compared with each other.
        """

    @abstractmethod
    def step(self, message: Message) -> Step:
        """Respond to the model's message: `content`, and any `tool_calls` and reasoning."""

    def close(self) -> None:  # noqa: B027
        """Release what the episode held."""


class EnvironmentConfig(UserCodeConfig):
    """Names an environment. Other keys go to its constructor, and a bare name needs no braces."""

    name: str | type[Environment]
    """A registered name, `FILE.py:CLASS`, or from Python the class itself."""

    def resolve(self) -> type[Environment]:
        """Import the class."""
        with blaming("rollout.environment"):
            found: type[Environment] = find_subclass(ENVIRONMENT_REGISTRY, self.name, Environment)
        return found

    def read_tools(self) -> Sequence[Mapping[str, Any]]:
        """Check that an instance can be built with the options, and return its tools' schemas.

        :meta private:
        """
        found = self.resolve()

        def read() -> Sequence[Mapping[str, Any]]:
            example = construct(found, self.model_extra or {}, ["deadline"])
            try:
                return example.tools  # type: ignore[no-any-return]
            finally:
                # As after an episode. This instance was never reset, which `close` may expect.
                with suppress(*USER_ERRORS):
                    result_of(example.close())

        with blaming("rollout.environment"):
            try:
                return call_within(self.deadline, read)
            except (DeadlineError, SystemExit) as error:
                raise InputError(f"it could not be built: {describe_exception(error)}.") from error
