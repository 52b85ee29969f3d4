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
_TAG_OR_CALL = re.compile(
    r'(?P<tag><tool_call>|\[TOOL_CALLS\])|\{\s*"(?:name|arguments|parameters|type)"\s*:'
)
_BEGUN_CALL = re.compile(r'\{\s*"name"\s*:\s*"(\w+)"\s*,\s*"(?:arguments|parameters)"')


def read_json_calls(text: str, tools: Sequence[Tool] = ()) -> tuple[str, Calls]:
    """Return the text before any call, and the calls.

    A call is a JSON object with `name`, and `arguments` or `parameters`, inside any tags or none.
    That covers the Hermes form (Qwen 2.5 and 3, SmolLM3), Llama 3's and Mistral's older one.
    """
    found: dict[int, dict[str, Any]] = {}
    offered, end, waiting_tag = {tool["function"]["name"] for tool in tools}, 0, None
    for match in islice(_TAG_OR_CALL.finditer(text), 2 * MAX_CALLS):
        if (start := match.start()) < end:
            continue
        if match["tag"]:
            found[start], waiting_tag = tool_call(UNREADABLE, {}), start
            continue
        call, stop = _call_at(text, start) or (None, end)
        if call is None and (begun := _BEGUN_CALL.match(text, start)):
            call = tool_call(begun[1], {})
        # Amid prose, an object with a name is more often an example than a call.
        is_meant = found or not text[:start].removesuffix("<|python_tag|>").strip()
        if call is not None and (is_meant or call["function"]["name"] in offered):
            place = start if waiting_tag is None else waiting_tag
            found[place] = call if stop > end else tool_call(UNREADABLE, {})
            end, waiting_tag = stop, None
    before = text[: min(found)].removesuffix("<|python_tag|>") if found else text
    return before, list(found.values())[:MAX_CALLS]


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
