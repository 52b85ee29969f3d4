"""Environments in which the model calls functions until it gives a final answer."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from pydantic import PositiveInt, validate_call
from transformers.utils import get_json_schema

from thinkrl.data.chat.json_calls import UNREADABLE
from thinkrl.data.records import Message
from thinkrl.environments.base import Environment, Step
from thinkrl.environments.calculator import calculator
from thinkrl.integration.sandbox.runner import Sandbox, SandboxConfig
from thinkrl.utils.awaiting import result_of
from thinkrl.utils.errors import InputError, ThinkRLError, describe_exception
from thinkrl.utils.imports import import_object

Tool = Callable[..., Any]


class ToolEnvironment(Environment):
    """Runs the model's calls of your functions, until it replies without one.

    What a function returns or raises goes back to the model as text, so that it can recover. A
    `ThinkRLError` or `sys.exit` means that the tool itself is broken, and fails the episode.

    Args:
        tools: Functions, sync or async, or `FILE.py:FUNCTION`. Their type hints and Google-style
            docstrings are what the model is told of them.
        max_calls: The most calls that are run in one turn.
        max_characters: A longer result loses its middle.
    """

    @validate_call
    def __init__(
        self,
        *,
        tools: Sequence[Tool | str],
        max_calls: PositiveInt = 8,
        max_characters: PositiveInt = 2000,
    ) -> None:
        functions = [import_object(tool) if isinstance(tool, str) else tool for tool in tools]
        self._functions = {function.__name__: function for function in functions}
        if not tools or len(self._functions) < len(tools):
            raise InputError("its tools must be one or more functions with different names.")
        self._schemas = [_schema_of(function) for function in functions]
        self._errors: dict[str, list[str | None]] = {name: [] for name in self._functions}
        self._max_calls = max_calls
        self._max_characters = max_characters

    @property
    def tools(self) -> Sequence[Mapping[str, Any]]:
        """The JSON schemas of the functions."""
        return self._schemas

    @property
    def tool_errors(self) -> dict[str, list[str | None]]:
        """For each function, what each of its calls so far raised, or None.

        :meta private:
        """
        return {name: list(errors) for name, errors in self._errors.items()}

    def step(self, message: Message) -> Step:
        """Run the message's calls in order. A message without any is the final answer."""
        calls = [call["function"] for call in message.get("tool_calls", ())]
        too_many = f"Error: at most {self._max_calls} calls are run in one turn."
        results = [self._run(call) for call in calls[: self._max_calls]]
        results += [too_many] * (len(calls) > self._max_calls)
        replies = [
            {"role": "tool", "name": call["name"], "content": self._shortened(result)}
            for call, result in zip(calls, results, strict=False)
        ]
        return Step(replies or None)

    def _run(self, call: Mapping[str, Any]) -> str:
        if call["name"] == UNREADABLE:
            return "Error: the call could not be read. Write it in the form that you were shown."
        if call["name"] not in self._functions:
            return f"Error: there is no such tool. The tools are: {', '.join(self._functions)}."
        function, errors = self._functions[call["name"]], self._errors[call["name"]]
        try:
            result = result_of(function(**call["arguments"]))
        except ThinkRLError:
            raise
        except Exception as error:
            if _accepts(function, call["arguments"]):
                errors.append(self._shortened(describe_exception(error)))
            return f"Error: {describe_exception(error)}"
        errors.append(None)
        return (
            result
            if isinstance(result, str)
            else json.dumps(result, ensure_ascii=False, default=str)
        )

    def _shortened(self, text: str) -> str:
        half = (self._max_characters + 1) // 2
        return text if len(text) <= self._max_characters else f"{text[:half]}[...]{text[-half:]}"


class CalculatorEnvironment(ToolEnvironment):
    """Gives the model a calculator for arithmetic. Its options are those of `tools`."""

    def __init__(self, *, tools: Sequence[Tool | str] = (), **options: Any) -> None:
        super().__init__(tools=[calculator, *tools], **options)


class PythonEnvironment(ToolEnvironment):
    """Lets the model run Python programs in a sandbox. Nothing is kept between two of them.

    Args:
        sandbox: Its limits, as for the `code` reward.
        tools: Further tools.
        **options: As for `ToolEnvironment`.
    """

    def __init__(
        self,
        *,
        sandbox: Mapping[str, Any] | None = None,
        tools: Sequence[Tool | str] = (),
        **options: Any,
    ) -> None:
        self._sandbox = _sandbox_for(SandboxConfig.parse(sandbox or {}, "sandbox"))
        super().__init__(tools=[self.python, *tools], **options)

    def python(self, code: str) -> str:
        """Run a Python program, and return what it prints.

        Args:
            code: The whole program.
        """
        execution = self._sandbox.run(code)
        if execution.timed_out:
            return "Error: the program ran out of time."
        output = execution.stdout + (execution.stderr if execution.exit_code else "")
        return output.strip() or "The program printed nothing."


def _accepts(function: Tool, arguments: Any) -> bool:
    """A call with the wrong arguments is the model's mistake, and never reaches the tool."""
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError:
        return False
    return True


@cache
def _sandbox_for(config: SandboxConfig) -> Sandbox:
    return Sandbox(config)


def _schema_of(function: Tool) -> Mapping[str, Any]:
    try:
        schema: Mapping[str, Any] = get_json_schema(function)
    except Exception as error:
        raise InputError(
            f"the tool {function.__name__} needs type hints, and a docstring that lists its "
            f"arguments under 'Args:' ({error})."
        ) from error
    return schema
