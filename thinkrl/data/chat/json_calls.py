"""Reading tool calls that a model wrote as JSON objects."""

import json
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

from thinkrl.data.chat.messages import Tool, tool_call

Calls = list[dict[str, Any]]

UNREADABLE = "unreadable_call"
"""The name of a call that the model began, but that cannot be read."""

MAX_CALLS = 64
_OPENING_TAG = re.compile(r"<tool_call>|\[TOOL_CALLS\]")
_CALL_START = re.compile(r'\{\s*"(?:name|arguments|parameters|type)"\s*:')
_BEGUN_CALL = re.compile(r'\{\s*"name"\s*:\s*"\w+"\s*,\s*"(?:arguments|parameters)"')


def read_json_calls(text: str, tools: Sequence[Tool] = ()) -> tuple[str, Calls]:
    """Return the text before any call, and the calls.

    A call is a JSON object with `name`, and `arguments` or `parameters`, inside any tags or none.
    That covers the Hermes form (Qwen 2.5 and 3, SmolLM3), Llama 3's and Mistral's older one.
    """
    calls: Calls = []
    first, end = len(text), 0
    for match in islice(_CALL_START.finditer(text), MAX_CALLS):
        if match.start() >= end and (found := _call_at(text, match.start())):
            calls.append(found[0])
            first, end = min(first, match.start()), found[1]
    if not calls and (begun := _BEGUN_CALL.search(text)):
        first, calls = begun.start(), [tool_call(UNREADABLE, {})]
    if tag := _OPENING_TAG.search(text):
        first, calls = min(first, tag.start()), calls or [tool_call(UNREADABLE, {})]
    return text[:first].removesuffix("<|python_tag|>") if calls else text, calls


def json_at(text: str, start: int) -> tuple[Any, int]:
    """Return the JSON value that begins at a position and its end, or None and that position."""
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start


def _call_at(text: str, start: int) -> tuple[dict[str, Any], int] | None:
    fields, end = json_at(text, start)
    if fields is None:
        return None
    arguments = fields.get("arguments", fields.get("parameters"))
    arguments = json_at(arguments.strip(), 0)[0] if isinstance(arguments, str) else arguments
    is_call = isinstance(fields.get("name"), str) and isinstance(arguments, dict)
    return (tool_call(fields["name"], arguments), end) if is_call else None
