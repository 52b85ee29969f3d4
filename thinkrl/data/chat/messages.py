"""The normal form of a conversation, whichever tool wrote it.

A message has a `role` and a `content`, which is text unless it holds images. The assistant's may
have `reasoning_content`, `tool_calls` with a dict of arguments, and `weight: 0` if it is only read.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from thinkrl.data.records import Message
from thinkrl.utils.errors import InputError

Tool = Mapping[str, Any]
"""A function's JSON schema, as `{"type": "function", "function": ...}`."""

SYSTEM_ROLES = ("system", "developer")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# OpenAI's, ms-swift's and Axolotl's.
WEIGHT_KEYS = ("weight", "loss", "loss_scale", "train", "training")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning")
_IMAGE_PARTS = ("image", "image_url")
_WEIGHTS = {"1": 1, "true": 1, "0": 0, "false": 0}


@dataclass(frozen=True)
class Conversation:
    """All that a chat template is given.

    Attributes:
        messages: In the normal form.
        tools: The functions that the model may call.
        options: The template's other variables, such as `enable_thinking`.
    """

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    def with_messages(self, *messages: Message) -> Self:
        """Return the same setting with other messages."""
        return replace(self, messages=messages)

    @property
    def uses_tools(self) -> bool:
        """Whether it has a tool, a call or a result."""
        turns = (m["role"] == "tool" or "tool_calls" in m for m in self.messages)
        return bool(self.tools) or any(turns)


def tool_call(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call in the form that chat templates take."""
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def normal_messages(messages: Sequence[Message]) -> list[Message]:
    """Return messages in the normal form. Those that have it already stay as they are."""
    normal: list[dict[str, Any]] = []
    for message in (m for given in messages for m in _split_off_results(given)):
        normal.append(_normal_message(message))
        if message["role"] == "tool" and "name" not in normal[-1]:
            normal[-1] |= _name_of_call(normal)
    return list(normal)


def normal_tools(value: Any, column: str = "tools") -> list[Tool]:
    """Return the schemas in a column: a list or its JSON text, with or without their wrappers."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    listed = _from_json(value)
    tools = [
        _from_json(tool) for tool in (listed if isinstance(listed, list | tuple) else [listed])
    ]
    functions = [tool.get("function") or tool if isinstance(tool, dict) else {} for tool in tools]
    if not all(isinstance(f, dict) and isinstance(f.get("name"), str) for f in functions):
        raise InputError(
            f"'{column}' must list the JSON schemas of functions, but is {value!r:.60}. If the "
            f"model is not to see it, set data.columns.{column}=null, or data.context=[]."
        )
    return [{"type": "function", "function": _normal_schema(function)} for function in functions]


def normal_call(call: Any) -> dict[str, Any]:
    """Return a call in the normal form. Its arguments, or all of it, may be JSON text."""
    call = _from_json(call)
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call must have a name and arguments, but is {call!r:.60}.")
    given = (function.get(key) for key in ("arguments", "parameters", "input", "args"))
    arguments = _from_json(next(filter(None, given), {}))
    if not isinstance(arguments, dict):
        raise InputError(
            f"the arguments of a call of {function['name']} must be a JSON object, but are "
            f"{arguments!r:.60}. Repair or remove the row."
        )
    identifier = call.get("call_id") or call.get("id")
    return ({"id": identifier} if identifier else {}) | tool_call(function["name"], arguments)


def with_json_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call whose arguments are JSON text, as in OpenAI's API."""
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def with_schema_arguments(message: Message, tools: Sequence[Tool]) -> Message:
    """A table gives each call the arguments of all the others, as nulls, and widens 1 to 1.0."""
    known = {tool["function"]["name"]: tool for tool in tools}

    def cleaned(call: Mapping[str, Any]) -> Mapping[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if name not in known:
            return call
        nullable, schemas = _nullable_parameters(known[name]), parameters_of(known[name])
        kept = {
            key: value for key, value in arguments.items() if value is not None or key in nullable
        }
        return {
            **call,
            **tool_call(name, {k: _narrowed(v, schemas.get(k)) for k, v in kept.items()}),
        }

    calls = message.get("tool_calls")
    return {**message, "tool_calls": [*map(cleaned, calls)]} if calls else message


def parameters_of(tool: Tool) -> Mapping[str, Any]:
    """Return the schema of each of a tool's parameters, by name."""
    parameters = tool["function"].get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    return properties if isinstance(properties, dict) else {}


def is_trained(message: Message) -> bool:
    """Whether a turn is the assistant's, and not marked as one that is only read."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _narrowed(value: Any, schema: Any) -> Any:
    is_integer = isinstance(schema, dict) and schema.get("type") == "integer"
    return int(value) if is_integer and isinstance(value, float) and value.is_integer() else value


def _nullable_parameters(tool: Tool) -> list[str]:
    parameters = parameters_of(tool)
    required = (parameters and tool["function"]["parameters"].get("required")) or ()
    return [
        name
        for name, schema in parameters.items()
        if name in required
        or re.search(r'"null"|"nullable": true', json.dumps(schema, default=str))
    ]


def _normal_message(given: Message) -> dict[str, Any]:
    own = (*_REASONING_KEYS, *WEIGHT_KEYS, "tool_calls", "function_call", "refusal")
    message = {key: value for key, value in given.items() if key not in own and value is not None}
    content, thoughts, calls = _read_content(given.get("content"), given["role"])
    message["content"] = content or given.get("refusal") or ""
    reasoning = next(filter(None, map(given.get, _REASONING_KEYS)), "\n\n".join(thoughts))
    if not isinstance(reasoning, str):
        raise InputError(f"a turn's reasoning must be text, but is {reasoning!r:.60}.")
    if reasoning.strip():
        message["reasoning_content"] = reasoning
    listed = _from_json(given.get("tool_calls") or given.get("function_call") or [])
    if calls := [*calls, *(listed if isinstance(listed, list | tuple) else [listed])]:
        message["tool_calls"] = [normal_call(call) for call in calls]
    # An API gives null, and no empty text, for a reply that it has withheld.
    is_withheld = given.get("content") is None and not (message["content"] or reasoning or calls)
    if given["role"] == "assistant" and (is_withheld or not _weight_of(given)):
        message["weight"] = 0
    return message


def _read_content(content: Any, role: str) -> tuple[str | list[Any], list[str], list[Any]]:
    """Return the text or the parts that a template takes, and any reasoning and calls among it."""
    if content is None or isinstance(content, str):
        return content or "", [], []
    is_parts = isinstance(content, list) and all(_kind_of(part) for part in content)
    if role == "tool" and is_parts:
        # A result may itself be a list, of texts or of documents that have one.
        kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
        is_parts = bool(kinds) and all(kind in (*_TEXT_PARTS, *_IMAGE_PARTS) for kind in kinds)
    if not is_parts:
        if role != "tool" and not isinstance(content, int | float):
            raise InputError(f"a turn's content must be text or parts, but is {content!r:.60}.")
        return json.dumps(content, ensure_ascii=False, default=str), [], []
    parts, thoughts, calls = [], [], []
    for part in content:
        if (kind := _kind_of(part)) in _TEXT_PARTS:
            parts.append({"type": "text", "text": _text_of(part)})
        elif kind in _REASONING_PARTS:
            thoughts.append(_text_of(part))
        elif kind == "tool_use":
            calls.append(part)
        elif kind in _IMAGE_PARTS:
            parts.append(part)
        else:
            raise InputError(f"a message has a part of type {kind!r:.30}, which is not read.")
    is_text = all(part["type"] == "text" for part in parts)
    return "".join(part["text"] for part in parts) if is_text else parts, thoughts, calls


def _kind_of(part: Any) -> Any:
    if isinstance(part, dict):
        return part.get("type") or ("text" if "text" in part else None)
    return "text" if isinstance(part, str) else None


def _text_of(part: Any) -> str:
    if isinstance(part, dict):
        return _text_of(part.get("text") or part.get(part.get("type")) or "")
    return "".join(map(_text_of, part)) if isinstance(part, list) else str(part)


def _split_off_results(message: Message) -> Iterator[Message]:
    """Anthropic's logs give a tool's result as a part of the user's turn."""
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    results = [part for part in parts if _kind_of(part) == "tool_result"]
    for result in results:
        identifier = result.get("tool_use_id")
        yield {"role": "tool", "content": result.get("content"), "tool_call_id": identifier}
    if not results:
        yield message
    elif rest := [part for part in parts if part not in results]:
        yield {**message, "content": rest}


def _name_of_call(messages: Sequence[Message]) -> dict[str, str]:
    """Name the call that the last message answers: by its id, or else by its place."""
    place = next((i for i, m in enumerate(reversed(messages)) if m["role"] != "tool"), 0)
    calls = messages[-1 - place].get("tool_calls", [])
    identifier = messages[-1].get("tool_call_id")
    found = [call for call in calls if identifier and call.get("id") == identifier]
    found = found or calls[place - 1 : place]
    return {"name": found[0]["function"]["name"]} if found else {}


def _weight_of(message: Message) -> int:
    for key in (key for key in WEIGHT_KEYS if message.get(key) is not None):
        if (weight := _WEIGHTS.get(str(message[key]).lower().removesuffix(".0"))) is None:
            raise InputError(
                f"a turn's '{key}' is {message[key]!r:.20}, but a turn is trained in full or not "
                "at all. Set it to 0 or 1."
            )
        if not weight:
            return 0
    return 1


def _normal_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    """Take OpenAI's flat form and Anthropic's too."""
    renamed = {"parameters" if k == "input_schema" else k: v for k, v in function.items()}
    if "parameters" in renamed:
        renamed["parameters"] = _from_json(renamed["parameters"])
    schema: dict[str, Any] = _without_nulls({k: v for k, v in renamed.items() if k != "type"})
    return schema


def _without_nulls(value: Any) -> Any:
    """A table gives each schema the keys of all the others."""
    if isinstance(value, dict):
        return {k: _without_nulls(v) for k, v in value.items() if v is not None or k == "default"}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _from_json(value: Any) -> Any:
    """Return what a text spells in JSON, and any other value as it is."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
