"""The normal form of a conversation, whichever tool wrote it.

A message has a `role` and a `content`, which is text unless it holds images. The assistant's may
have `reasoning_content`, `tool_calls` with a dict of arguments, and `weight: 0` if it is only read.
"""

import json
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
IMAGE_PARTS = ("image", "image_url")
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


def normal_tools(value: Any) -> list[Tool]:
    """Return the schemas in a column: a list or its JSON text, with or without their wrappers."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    tools = map(from_json, _json_list(value))
    functions = [tool.get("function") or tool if isinstance(tool, dict) else {} for tool in tools]
    if not all(isinstance(f, dict) and isinstance(f.get("name"), str) for f in functions):
        raise InputError(
            f"'tools' must list the JSON schemas of functions, but is {value!r:.60}. If the "
            "model is not to see it, set data.columns.tools=null, or data.context=[]."
        )
    return [{"type": "function", "function": _normal_schema(function)} for function in functions]


def normal_call(call: Any) -> dict[str, Any]:
    """Return a call in the normal form. Its arguments, or all of it, may be JSON text."""
    call = from_json(call)
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call must have a name and arguments, but is {call!r:.60}.")
    given = (function.get(key) for key in ("arguments", "parameters", "input", "args"))
    arguments = from_json(next(filter(None, given), {}))
    if not isinstance(arguments, dict):
        raise InputError(
            f"the arguments of a call of {function['name']} must be a JSON object, but are "
            f"{arguments!r:.60}. Repair or remove the row."
        )
    identifier = call.get("call_id") or call.get("id")
    return ({"id": identifier} if identifier else {}) | tool_call(function["name"], arguments)


def as_sent(messages: Sequence[Message], *, json_arguments: bool) -> list[dict[str, Any]]:
    """Return copies without `weight`. Arguments may become JSON text, as in OpenAI's API."""

    def with_text(call: Mapping[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    sent = [{key: value for key, value in m.items() if key != "weight"} for m in messages]
    for message in sent:
        if json_arguments and "tool_calls" in message:
            message["tool_calls"] = [*map(with_text, message["tool_calls"])]
    return sent


def with_schema_arguments(message: Message, tools: Sequence[Tool]) -> Message:
    """A table gives each call the arguments of all the others, as nulls, and widens 1 to 1.0."""
    known = {tool["function"]["name"]: tool for tool in tools}

    def cleaned(call: Mapping[str, Any]) -> Mapping[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if (tool := known.get(name)) is None:
            return call
        kept = {
            key: _narrowed(value, parameters_of(tool).get(key))
            for key, value in arguments.items()
            if value is not None or _is_nullable(tool, key)
        }
        return {**call, **tool_call(name, kept)}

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


def _is_nullable(tool: Tool, name: str) -> bool:
    if name not in parameters_of(tool):
        return False
    schema = json.dumps(parameters_of(tool)[name], default=str)
    required = tool["function"]["parameters"].get("required") or ()
    return name in required or '"null"' in schema or '"nullable": true' in schema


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
    if calls := calls + _json_list(given.get("tool_calls") or given.get("function_call") or []):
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
        is_parts = bool(kinds) and all(kind in (*_TEXT_PARTS, *IMAGE_PARTS) for kind in kinds)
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
        elif kind in IMAGE_PARTS:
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
    """Name the call whose result the last message is: by its id, or else by its place."""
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


def _normal_schema(function: Mapping[str, Any]) -> Any:
    """Take OpenAI's flat form and Anthropic's too."""
    renamed = {"parameters" if k == "input_schema" else k: v for k, v in function.items()}
    if "parameters" in renamed:
        renamed["parameters"] = from_json(renamed["parameters"])
    return _without_nulls({key: value for key, value in renamed.items() if key != "type"})


def _without_nulls(value: Any) -> Any:
    """A table gives each schema the keys of all the others."""
    if isinstance(value, dict):
        return {k: _without_nulls(v) for k, v in value.items() if v is not None or k == "default"}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def from_json(value: Any) -> Any:
    """Return what a text spells in JSON, and any other value as it is."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _json_list(value: Any) -> list[Any]:
    listed = from_json(value)
    return list(listed) if isinstance(listed, list | tuple) else [listed]
