"""Giving the turns of other tools the usual roles: ShareGPT's, ms-swift's and OpenAI's."""

import re
from collections.abc import Iterator
from typing import Any, TypeGuard

from thinkrl.data.chat.messages import WEIGHT_KEYS, from_json
from thinkrl.utils.errors import InputError

_CALL = "tool_call"
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "tool_response", "function", "ipython"), "tool"),
    "function_response": "tool",
    **dict.fromkeys((_CALL, "function_call"), _CALL),
    "system": "system",
    "developer": "developer",
}
# LlamaFactory lets a thought come before the calls, and tags stand around them.
_THOUGHT_AND_CALLS = re.compile(
    r"(?P<thought>\s*<think>.*?</think>\s*)?(?:<tool_call>)?(?P<calls>.*?)(?:</tool_call>\s*)?",
    re.DOTALL,
)


def as_turns(value: Any) -> Any:
    """Return a conversation as a list of messages with roles, and any other value as it is."""
    # In ShareGPT's pairs, `chosen` and `rejected` are single turns.
    if isinstance(value, dict) and (value.keys() >= {"from", "value"} or "role" in value):
        value = [value]
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        return value
    messages: list[dict[str, Any]] = []
    is_unfinished = False
    for message in (message for turn in value for message in _messages_of(turn)):
        is_call = message.get("role") == _CALL
        message = _as_calling_turn(message) if is_call else message
        is_own = bool(messages) and messages[-1].get("role") == message.get("role") == "assistant"
        if is_own and (is_call or is_unfinished):
            message = _joined(messages.pop(), message)
        is_unfinished = message.pop("is_unfinished", False)
        messages.append(message)
    return messages


def is_conversation(value: Any) -> TypeGuard[list[dict[str, Any]]]:
    """Whether a value is a list of messages with roles."""
    return isinstance(value, list) and all(isinstance(m, dict) and "role" in m for m in value)


def _messages_of(turn: dict[str, Any]) -> Iterator[dict[str, Any]]:
    # A table gives every message the keys of all the others, and templates test for a key.
    message = {k: v for k, v in turn.items() if v is not None or k in ("content", "value")}
    if isinstance(role := message.get("role"), str):
        yield message | {"role": _ROLES.get(role.strip().lower(), role)}
    elif message.keys() >= {"from", "value"}:
        speaker, content = message.pop("from"), message.pop("value")
        if (role := _ROLES.get(str(speaker).strip().lower())) is None:
            raise InputError(
                f"a turn is from {speaker!r:.40}. Use human, gpt, system, function_call or "
                "observation, or write the conversation as 'messages' with roles."
            )
        yield {"role": role, "content": content, **message}
    elif "human" in message:
        roles = (("user", "human"), ("assistant", "assistant"))
        yield from ({"role": role, "content": message[k]} for role, k in roles if k in message)
    else:
        yield _from_responses_api(message)


def _from_responses_api(item: dict[str, Any]) -> dict[str, Any]:
    match item.get("type"):
        case "function_call":
            return {"role": _CALL, "content": item}
        case "function_call_output":
            output, identifier = item.get("output"), item.get("call_id")
            return {"role": "tool", "content": output, "tool_call_id": identifier}
        case "reasoning":
            parts = item.get("content") or item.get("summary") or []
            text = "\n\n".join(part.get("text", "") for part in parts)
            thought = {"reasoning_content": text, "is_unfinished": True}
            return {"role": "assistant", "content": "", **thought}
    return item


def _as_calling_turn(message: dict[str, Any]) -> dict[str, Any]:
    calls, thought = message.get("content"), ""
    if isinstance(calls, str) and (parts := _THOUGHT_AND_CALLS.fullmatch(calls)):
        if isinstance(parsed := from_json(parts["calls"]), str):
            raise InputError(
                f"a tool call must be JSON with a name and arguments, but is {calls!r:.60}."
            )
        calls, thought = parsed, parts["thought"] or ""
    listed = calls if isinstance(calls, list) else [calls]
    return {**message, "role": "assistant", "content": thought, "tool_calls": listed}


def _joined(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Some tools give a turn's reasoning, its text and each of its calls a message of its own."""
    marks = [{key: m[key] for key in WEIGHT_KEYS if key in m} for m in (first, second)]
    if len({all(own.values()) for own in marks}) > 1:
        raise InputError(
            "a call and the message before it are one turn, but only one is marked to be trained. "
            "Mark them alike."
        )
    contents = [content for m in (first, second) if (content := m.get("content"))]
    joined = {**first, **second, "content": contents[0] if contents else ""}
    if len(contents) == 2:
        joined["content"] = [p for c in contents for p in (c if isinstance(c, list) else [c])]
    calls = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    return {**joined, "tool_calls": calls} if calls else joined
