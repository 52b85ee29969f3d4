"""Giving rows the usual column names: other spellings, and ShareGPT's, Alpaca's and verl's rows."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from thinkrl.data.records import Message, Row
from thinkrl.utils.errors import InputError

# A prompt is taken from the first of these that a row has.
_BEFORE_INSTRUCTION = ("prompt", "messages", "question", "problem")
OWN_PROMPT_COLUMNS = (*_BEFORE_INSTRUCTION, "instruction", "query")
USUAL_COLUMNS = frozenset(
    {*OWN_PROMPT_COLUMNS, "input", "text", "completion", "response", "output", "chosen", "rejected"}
    | {"label", "answer", "ground_truth", "final_answer", "solution", "target"}
)
_CHAT_COLUMNS = ("prompt", "messages", "completion", "chosen", "rejected")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
    "system": "system",
}


def standardised(row: Row) -> Row:
    """Return the row with the usual columns added. The user's own stay beside them."""
    columns = dict(row.columns)
    try:
        for alias, name in _aliases(tuple(columns)).items():
            columns[alias] = columns[name]
        _add_sharegpt_messages(columns)
        for name in _CHAT_COLUMNS:
            if isinstance(value := columns.get(name), (list, dict)):
                columns[name] = _as_messages(value)
        _add_alpaca_prompt(columns)
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from error
    # verl keeps the gold answer inside this column.
    if isinstance(verl := columns.get("reward_model"), dict) and "ground_truth" in verl:
        columns.setdefault("ground_truth", verl["ground_truth"])
    return Row(columns, row.place, row.folder)


def plain_name(name: str) -> str:
    """Return a column's name as code would spell it: `Final Answer ` as `final_answer`."""
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").strip().lower())


def without_aliases(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns without the second names that `standardised` gave them, for writing."""
    aliases = {
        alias
        for name, value in columns.items()
        if (alias := plain_name(name)) != name and alias in columns and columns[alias] is value
    }
    return {name: value for name, value in columns.items() if name not in aliases}


@lru_cache(maxsize=256)
def _aliases(names: tuple[Any, ...]) -> dict[str, str]:
    """Map each plain name that the row lacks to the one column that is spelled like it."""
    spellings: dict[str, list[str]] = {}
    for name in names:
        if isinstance(name, str):
            spellings.setdefault(plain_name(name), []).append(name)
    for alias, own in spellings.items():
        if len(own) > 1 and alias not in own and alias in USUAL_COLUMNS:
            raise InputError(f"both {own[0]!r} and {own[1]!r} could be '{alias}'. Rename one.")
    return {alias: own[0] for alias, own in spellings.items() if len(own) == 1 and own != [alias]}


def _add_sharegpt_messages(columns: dict[str, Any]) -> None:
    turns = columns.get("conversations") or columns.get("conversation")
    if not (turns and isinstance(turns, list)) or columns.keys() & OWN_PROMPT_COLUMNS:
        return
    messages = _as_messages(turns)
    if isinstance(messages[0], dict) and "role" in messages[0]:
        has_system = messages[0]["role"] == "system"
        columns["messages"] = messages if has_system else [*_system_of(columns), *messages]


def _add_alpaca_prompt(columns: dict[str, Any]) -> None:
    """Plain Alpaca rows need nothing. LLaMA-Factory's may add `system` and `history`."""
    instruction = columns.get("instruction")
    if not isinstance(instruction, str) or any(name in columns for name in _BEFORE_INSTRUCTION):
        return
    messages, history = _system_of(columns), columns.get("history")
    for pair in history if isinstance(history, list) else []:
        if not (isinstance(pair, list) and [type(text) for text in pair] == [str, str]):
            raise InputError(
                f"'history' must list pairs of an instruction and its answer, but has {pair!r:.60}."
            )
        messages += [{"role": "user", "content": pair[0]}]
        messages += [{"role": "assistant", "content": pair[1]}]
    if messages and instruction.strip():
        question = f"{instruction}\n\n{columns['input']}" if columns.get("input") else instruction
        columns["prompt"] = [*messages, {"role": "user", "content": question}]


def _system_of(columns: Mapping[str, Any]) -> list[Message]:
    system = columns.get("system")
    is_given = isinstance(system, str) and system.strip()
    return [{"role": "system", "content": system}] if is_given else []


def _as_messages(value: list[Any] | dict[str, Any]) -> Any:
    if isinstance(value, list):
        return [_as_message(turn) if isinstance(turn, dict) else turn for turn in value]
    # In ShareGPT's pairs, `chosen` and `rejected` are single turns.
    return [_as_message(value)] if value.keys() >= {"from", "value"} else value


def _as_message(turn: dict[str, Any]) -> dict[str, Any]:
    # A table gives every message the keys of all the others, and templates test for a key.
    message = {k: v for k, v in turn.items() if v is not None or k in ("content", "value")}
    if "role" not in message and message.keys() >= {"from", "value"}:
        speaker, content = message.pop("from"), message.pop("value")
        if (role := _ROLES.get(str(speaker).strip().lower())) is None:
            raise InputError(
                f"a turn is from {speaker!r:.40}. Use human, gpt, system or observation, or write "
                "the conversation as 'messages' with roles."
            )
        return {"role": role, "content": content, **message}
    if isinstance(role := message.get("role"), str):
        message["role"] = _ROLES.get(role.strip().lower(), role)
    return message
