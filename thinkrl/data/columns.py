"""Reading a prompt, or any text or conversation, out of a row's columns."""

import json
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from thinkrl.data.config import TEMPLATE_PLACE
from thinkrl.data.readers.layouts import OWN_PROMPT_COLUMNS
from thinkrl.data.readers.turns import as_turns
from thinkrl.data.records import Message
from thinkrl.utils.errors import InputError, suggest

# `input` comes last, as it may only be the context of another column.
PROMPT_COLUMNS = (*OWN_PROMPT_COLUMNS, "input")
# High enough that `{your answer}` is not taken for the column `answer`.
_TYPO_SIMILARITY = 0.85


def prompt_column(columns: Mapping[str, Any]) -> str | None:
    """Return the first of the usual names for a prompt that a row has."""
    return next((name for name in PROMPT_COLUMNS if name in columns), None)


def prompt_in(columns: Mapping[str, Any], name: str) -> str | list[Message]:
    """Return the prompt in a column, without any completion."""
    prompt = check_text_or_messages(columns[name], name)
    # The last turn of a whole conversation is the completion, not part of the prompt.
    return prompt[: start_of_last_turn(prompt)] if isinstance(prompt, list) else prompt


def start_of_last_turn(messages: Sequence[Message]) -> int:
    """Return the place of the assistant's turn that ends a conversation, or else its length."""
    return len(messages) - (len(messages) > 1 and messages[-1]["role"] == "assistant")


def fill_template(template: str, columns: Mapping[str, Any], key: str) -> str:
    """Replace each `{column}`. Other braces stay, so that LaTeX and JSON need no escaping."""

    def value(place: re.Match[str]) -> str:
        if place[1] is None or not _means_a_column(place[1], columns):
            return place[0]
        if columns.get(place[1]) is None:
            raise InputError(
                f"{key} has {place[0]}, but the row has no such value. {suggest(place[1], columns)}"
            )
        return str(columns[place[1]])

    return TEMPLATE_PLACE.sub(value, template)


def _means_a_column(name: str, columns: Mapping[str, Any]) -> bool:
    """Tell `{question}`, `{Review Text}` and a typo in either from braces such as `{1, 2}`."""
    if name in columns or (name.isascii() and name.isidentifier()):
        return True
    known = [str(column).casefold() for column in columns]
    return bool(get_close_matches(name.casefold(), known, cutoff=_TYPO_SIMILARITY))


def check_text_or_messages(value: Any, column: str) -> str | list[Message]:
    """Return `value` if it is text or a conversation, and not empty."""
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise InputError(f"'{column}' is empty. Fill it in, or remove the row.")
    value = as_turns(value)
    is_chat = isinstance(value, list) and all(map(_is_message, value))
    if not isinstance(value, str) and not is_chat:
        raise InputError(
            f"'{column}' must be text or a list of messages with a role and content, "
            f"but is {value!r:.60}."
        )
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"'{column}' holds half of a Unicode pair. Repair the text.") from error
    checked: str | list[Message] = value
    return checked


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        return False
    return not value.keys().isdisjoint(("content", "tool_calls", "function_call", "refusal"))
