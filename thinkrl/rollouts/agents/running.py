"""Starting and stopping an agent for one episode: a function, or a program."""

import copy
import inspect
import json
import os
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple, Protocol
from urllib.request import getproxies, proxy_bypass

from thinkrl.rewards.calling import UserFunction
from thinkrl.rollouts.agents.config import AgentConfig
from thinkrl.rollouts.agents.endpoint import LOOPBACK
from thinkrl.utils import watchdog
from thinkrl.utils.awaiting import in_background, result_of
from thinkrl.utils.errors import (
    InputError,
    ThinkRLError,
    blaming,
    describe_exception,
    refuse_hidden,
)
from thinkrl.utils.imports import import_object
from thinkrl.utils.limits import MAX_REWARD
from thinkrl.utils.processes import kill_group, start_watched
from thinkrl.utils.secrets import without_keys
from thinkrl.utils.workers import Worker

_TAIL_BYTES = 2**14
_MOST_CHARACTERS = 300


class Access(NamedTuple):
    """How an agent reaches the model. A function gets these by name."""

    base_url: str
    api_key: str
    model: str


class AgentError(ThinkRLError):
    """An agent has failed. The message is its episode's reason."""


class Agent(Protocol):
    """What runs the episodes."""

    def check(self, columns: Mapping[str, Any]) -> None:
        """Raise an `InputError` if a row lacks something that the agent needs."""

    def start(self, columns: Mapping[str, Any], access: Access, stop: ExitStack) -> Future[Any]:
        """Begin an episode, and return its outcome. `stop` gets what ends it, finished or not."""

    def describe(self, error: BaseException) -> str:
        """Return the reason for an outcome that is an error."""


def make_agent(config: AgentConfig) -> Agent:
    """Import the function, or find the program."""
    _keep_loopback_from_proxies()
    with blaming("rollout.agent"):
        return _Program(config.command) if config.command else _Function(config)


def reward_of(returned: Any) -> float | None:
    """Return the number that an agent has returned. Anything else, such as its answer, is none."""
    if not hasattr(returned, "__float__"):
        return None
    if not abs(reward := float(returned)) <= MAX_REWARD:
        raise AgentError(f"its reward must be finite in float32, not {reward}")
    return reward


class _Function:
    def __init__(self, config: AgentConfig) -> None:
        function = import_object(config.name) if isinstance(config.name, str) else config.name
        if not callable(function):
            raise InputError(f"it is a {type(function).__name__}, not a function.")
        refuse_hidden(options := config.model_extra or {})
        self._function = UserFunction(function, options, config.deadline)
        self._function.check_options(Access._fields)
        if not self._function.takes("base_url") or not self._function.takes("api_key"):
            raise InputError(
                "the function must take base_url and api_key, and give them to its client. To run "
                "one that reads OPENAI_BASE_URL and OPENAI_API_KEY, name it as a command."
            )

    def check(self, columns: Mapping[str, Any]) -> None:
        self._function.check_columns("rollout.agent", columns, Access._fields)

    def start(self, columns: Mapping[str, Any], access: Access, stop: ExitStack) -> Future[Any]:
        # Each episode of a group gets a row of its own, as an agent may add to its messages.
        call = self._function.bound({**copy.deepcopy(dict(columns)), **access._asdict()})
        if inspect.iscoroutinefunction(call):
            return stop.enter_context(in_background(_awaited(call)))
        worker = stop.enter_context(closing(Worker("thinkrl-agent")))
        outcome = worker.submit(lambda: result_of(call()))
        stop.callback(lambda: None if outcome.done() else worker.interrupt())
        return outcome

    def describe(self, error: BaseException) -> str:
        return self._function.describe(error)


class _Program:
    def __init__(self, command: tuple[str, ...]) -> None:
        if (program := shutil.which(os.path.expanduser(command[0]))) is None:
            raise InputError(
                f"there is no program '{command[0]}' that can be run. Give each word of the "
                "command as an item of its own, such as [python, agent.py]."
            )
        self._command = [program, *command[1:]]

    def check(self, columns: Mapping[str, Any]) -> None:
        """A program is given any row."""

    def start(self, columns: Mapping[str, Any], access: Access, stop: ExitStack) -> Future[Any]:
        # Files, as a pipe would block a program that writes much, or us on one that never reads.
        row, output, errors = (stop.enter_context(TemporaryFile()) for _ in range(3))  # noqa: SIM115
        row.write(json.dumps(columns, default=str).encode() + b"\n")
        row.seek(0)
        names = ("OPENAI_BASE_URL", "OPENAI_API_KEY", "OPENAI_MODEL")
        variables = os.environ | dict(zip(names, access, strict=True))
        process = start_watched(self._command, "", variables, row, output, errors)
        stop.callback(kill_group, process)

        def finish() -> float | None:
            process.wait()
            return _result(_tail(output), _tail(errors))

        return stop.enter_context(closing(Worker("thinkrl-agent"))).submit(finish)

    def describe(self, error: BaseException) -> str:
        return str(error) if isinstance(error, AgentError) else describe_exception(error)


async def _awaited(call: Callable[[], Any]) -> Any:
    try:
        return await call()
    except SystemExit as error:
        raise AgentError(f"it called sys.exit({error.code!r})") from error


def _tail(file: IO[bytes]) -> list[str]:
    """Return the last lines that are not blank."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]


def _result(output: list[str], errors: list[str]) -> float | None:
    endings = [line for line in errors if line.startswith(watchdog.EXITED)]
    if endings[-1:] != [f"{watchdog.EXITED} 0."]:
        said = [line for line in errors if line not in endings][-1:]
        reason = " ".join([*(endings[-1:] or ["It was killed."]), *said])
        raise AgentError(without_keys(reason)[:_MOST_CHARACTERS].rstrip("."))
    with suppress(ValueError, IndexError):
        return float(output[-1])
    return None


def _keep_loopback_from_proxies() -> None:
    """SDKs would send the calls and their keys to a proxy that the environment names."""
    if getproxies().keys() & {"http", "all"} and not proxy_bypass(LOOPBACK):
        others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, (others, LOOPBACK)))
