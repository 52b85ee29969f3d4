"""What a row offers the model besides its question: a system message, earlier turns, passages."""

import inspect
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, reduce
from typing import Any

from transformers import PreTrainedTokenizerBase

from thinkrl.data.chat.messages import SYSTEM_ROLES, from_json, normal_messages
from thinkrl.data.columns import prompt_column
from thinkrl.data.config import TEMPLATE_PLACE, DataConfig
from thinkrl.data.readers.layouts import is_request
from thinkrl.data.readers.turns import as_turns, is_conversation
from thinkrl.data.records import Message
from thinkrl.utils.errors import InputError

TOOLS, OPTIONS = "tools", "chat_template_kwargs"
_SYSTEM_COLUMNS, _HISTORY = ("system", "system_prompt"), "history"
_TURN_COLUMNS = {*_SYSTEM_COLUMNS, _HISTORY}
_ALPACA = ("system", _HISTORY, "input")
_LEAST_QUOTED_WORDS = 4


class Context:
    """The columns of a row that `data.context` names, and that are not in its prompt already.

    Attributes:
        values: Those that are not empty, by name.
        system: The row's system message.
    """

    def __init__(self, columns: Mapping[str, Any], config: DataConfig) -> None:
        template, own = config.prompt_template, prompt_column(columns)
        self._is_alpaca = own == "instruction" and template is None
        self._is_continued = config.chat is False and not self._is_alpaca
        names = dict.fromkeys((*_ALPACA * self._is_alpaca, *config.context))
        taken = {own, *(name for name in config.columns.values() if name not in config.columns)}
        if template is not None:
            # It says itself what stands in the question.
            taken = {*TEMPLATE_PLACE.findall(template), *names.keys() - _TURN_COLUMNS}
        values = {name: columns.get(name) for name in names if name not in taken}
        if own == "messages" and is_request(values.get("input")):
            del values["input"]
        self.values = {name: value for name, value in values.items() if _is_given(value)}
        texts = (self.values.get(name) for name in _SYSTEM_COLUMNS)
        self.system = next((text for text in texts if isinstance(text, str)), None)

    def added_to(self, prompt: str | list[Message]) -> str | list[Message]:
        """Return the prompt with the passages and the earlier turns. `system` is left for later."""
        history, passages = _earlier_turns(self.values.get(_HISTORY)), []
        shown = prompt if isinstance(prompt, str) else "\n".join(map(_text_of, prompt))
        for value in (v for k, v in self.values.items() if k not in _TURN_COLUMNS):
            if is_conversation(turns := as_turns(value)):
                history += turns
            elif self._is_alpaca or not _is_quoted(_as_text(value), shown):
                passages.append(_as_text(value))
        if isinstance(prompt, list):
            first = next((i for i, m in enumerate(prompt) if m["role"] == "user"), None)
            is_new = not all(_text_of(turn) in shown for turn in history)
            if first is None:
                return prompt
            question = reduce(with_text_added, passages, prompt[first])
            return [*prompt[:first], *history * is_new, question, *prompt[first + 1 :]]
        if self._is_continued:
            # The model continues the prompt, so anything after it would stand in its own text.
            return "\n\n".join([*map(_text_of, history), *passages, prompt])
        prompt = "\n\n".join([prompt, *passages])
        if history or (self._is_alpaca and self.system):
            return with_system([*history, {"role": "user", "content": prompt}], self.system)
        return prompt


def with_system(messages: Sequence[Message], system: str | None) -> list[Message]:
    """Return a conversation that opens with this system message, unless it has its own."""
    if system is None or messages[0]["role"] in SYSTEM_ROLES:
        return list(messages)
    return [{"role": "system", "content": system}, *messages]


def template_options(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's own variables for the chat template."""
    options = columns.get(OPTIONS)
    if not _is_given(options):
        return {}
    try:
        options = dict(from_json(options) if options else {})
    except (ValueError, TypeError) as error:
        raise InputError(
            f"'{OPTIONS}' must hold variables for the chat template, but is {options!r:.60}."
        ) from error
    if reserved := sorted(options.keys() & _reserved_names()):
        raise InputError(f"'{OPTIONS}' sets {reserved[0]}, which a row cannot. Remove it.")
    # A table gives each row the keys of all the others.
    return {name: value for name, value in options.items() if value is not None}


@cache
def _reserved_names() -> set[str]:
    names = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
    return {*names, "messages", "tokenizer", "as_prompt"} - {TOOLS, "documents"}


def _is_given(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    if isinstance(value, float):
        return not math.isnan(value)  # pandas' empty cell.
    return value is not None and value != [] and value != {}


def _as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _text_of(message: Message) -> str:
    content = normal_messages([message])[0]["content"]
    return content if isinstance(content, str) else "".join(p.get("text") or "" for p in content)


def _is_quoted(passage: str, prompt: str) -> bool:
    """Whether a prompt was made with the passage. A short one may occur in it by chance."""
    passage = passage.strip()
    if len(passage.split()) >= _LEAST_QUOTED_WORDS:
        return passage in prompt
    return re.search(rf"(?<!\w){re.escape(passage)}[ \t]*$", prompt, re.MULTILINE) is not None


def with_text_added(message: Message, text: str) -> Message:
    """Return a message with a further paragraph."""
    content = message["content"]
    if isinstance(content, list):
        return {**message, "content": [*content, {"type": "text", "text": f"\n\n{text}"}]}
    return {**message, "content": f"{content}\n\n{text}"}


def _earlier_turns(history: Any) -> list[Message]:
    history = from_json(history)
    if is_conversation(turns := as_turns(history or [])):
        return list(turns)
    pairs = history if isinstance(history, list) else [history]
    for pair in pairs:
        if not (isinstance(pair, list) and [type(text) for text in pair] == [str, str]):
            raise InputError(
                f"'history' must list pairs of an instruction and its reply, but has "
                f"{pair!r:.60}. If the model is not to see it, set data.columns.history=null."
            )
    return exchanges(pairs)


def exchanges(pairs: Iterable[Sequence[str]]) -> list[Message]:
    """Return pairs of a prompt and its completion as turns of the user and the assistant."""
    turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": content} for role, content in turns]
