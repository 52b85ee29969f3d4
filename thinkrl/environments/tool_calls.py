"""Reading tool calls that a model wrote as JSON."""

import json
import re
from itertools import islice
from typing import Any

from thinkrl.data.records import Message

UNREADABLE = "unreadable_call"
"""The name of a call that the model began, but that cannot be read."""

_OPENING_TAG = "<tool_call>"
_CALL_START = re.compile(r'\{\s*"(?:name|arguments|parameters|type)"\s*:')
_BEGUN_CALL = re.compile(r'\{\s*"name"\s*:\s*"\w+"\s*,\s*"(?:arguments|parameters)"')
_MAX_ATTEMPTS = 64


def tool_call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a call in the form that chat templates take."""
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def read_json_calls(text: str) -> Message:
    """Return the assistant message that `text` spells.

    A call is a JSON object with `name`, and `arguments` or `parameters`, inside any tags or none.
    That covers the Hermes form (Qwen, SmolLM3), Llama 3's and Mistral's. Calls inside reasoning do
    not count.
    """
    spoken = len(text) - len(text.rpartition("</think>")[2])
    if "<think>" in text[spoken:]:
        return {"role": "assistant", "content": text}
    calls: list[dict[str, Any]] = []
    first, end = len(text), spoken
    for match in islice(_CALL_START.finditer(text, spoken), _MAX_ATTEMPTS):
        if match.start() >= end and (found := _call_at(text, match.start())):
            calls.append(found[0])
            first, end = min(first, match.start()), found[1]
    if not calls and (begun := _BEGUN_CALL.search(text, spoken)):
        first, calls = begun.start(), [tool_call(UNREADABLE, {})]
    if (tag := text.find(_OPENING_TAG, spoken)) >= 0:
        first, calls = min(first, tag), calls or [tool_call(UNREADABLE, {})]
    return {
        "role": "assistant",
        "content": text[:first],
        **({"tool_calls": calls} if calls else {}),
    }


def _call_at(text: str, start: int) -> tuple[dict[str, Any], int] | None:
    try:
        fields, end = json.JSONDecoder(strict=False).raw_decode(text, start)
        arguments = fields.get("arguments", fields.get("parameters"))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return None
    is_call = isinstance(fields.get("name"), str) and isinstance(arguments, dict)
    return (tool_call(fields["name"], arguments), end) if is_call else None
