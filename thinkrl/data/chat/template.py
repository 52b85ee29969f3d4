"""A chat template, and what it can write, which is found out by rendering probe messages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import date
from functools import cached_property
from itertools import count, product
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from thinkrl.data.chat.messages import Conversation, as_sent, tool_call
from thinkrl.data.chat.supplied import with_date
from thinkrl.data.records import Message
from thinkrl.utils.errors import InputError
from thinkrl.utils.tokenizer import render_chat

MARKER, _THOUGHT, _PROBE_NAME = "8642097531", "2468013579", "probe_tool"
THINKING_SWITCHES = ("enable_thinking", "thinking")
QUESTION = {"role": "user", "content": "a"}
PROBE_CALL = tool_call(_PROBE_NAME, {"text": f"a {MARKER}", "count": 2})
_PARAMETERS = {
    "text": {"type": "string", "description": "A text."},
    "count": {"type": "integer", "description": "A count."},
}
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE_NAME,
        "description": "Does nothing.",
        "parameters": {"type": "object", "properties": _PARAMETERS, "required": [*_PARAMETERS]},
    },
}
_MAX_SHAPES = 1024
_day: ContextVar[date | None] = ContextVar("template_date", default=None)


@contextmanager
def fixed_date(day: date | None) -> Iterator[None]:
    """Give this date to the templates that are opened in the block without one, as a judge's is."""
    token = _day.set(day)
    try:
        yield
    finally:
        _day.reset(token)


class _CallNeeds(NamedTuple):
    """What a template needs to write a call, and whether it then shows the arguments."""

    json_arguments: bool = False
    ids: bool = False
    shows_arguments: bool = False


class ChatTemplate:
    """Renders conversations in the normal form.

    Args:
        tokenizer: Gives the special tokens.
        source: The Jinja text.
        day: The date that it writes. By default that of `fixed_date`, or else today's.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, source: str, day: date | None) -> None:
        self.source = source
        self.day = day or _day.get() or date.today()
        self._tokenizer = tokenizer
        self._dated = with_date(source, self.day)
        self._whole_shapes: set[str] = set()

    def render(
        self, chat: Conversation, needs: _CallNeeds | None = None, *, as_prompt: bool = True
    ) -> str:
        """Return the text, which `as_prompt` ends with what opens the assistant's next turn."""
        needs = needs or (self._call_needs if chat.uses_tools else None) or _CallNeeds()
        messages = as_sent(chat.messages, json_arguments=needs.json_arguments)
        for message in messages:
            if message["role"] == "developer" and not self._has_developer:
                message["role"] = "system"
        if needs.ids:
            _add_ids(messages)
        options = {**chat.options, **({"tools": list(chat.tools)} if chat.tools else {})}
        options |= {"add_generation_prompt": as_prompt, "chat_template": self._dated}
        return render_chat(self._tokenizer, messages, **options)

    def check_shows(self, chat: Conversation, start: int, *, as_prompt: bool = True) -> None:
        """Raise an `InputError` if the text lacks one of the messages from that at `start` on."""
        outlines = [self._outline(message, number) for number, message in enumerate(chat.messages)]
        shape = repr((outlines, bool(chat.tools), chat.options, start, as_prompt))
        if shape in self._whole_shapes:
            return
        text = self.render(chat.with_messages(*(o for o, _ in outlines)), as_prompt=as_prompt)
        for number, (message, markers) in enumerate(outlines[start:], start + 1):
            if all(marker in text for marker in markers):
                continue
            part, fix = f"message {number}, whose role is '{message['role']}'", "Change the row"
            if "tool_calls" in message:
                part, fix = f"a tool call of message {number}", "Give each call a turn of its own"
            raise InputError(
                f"the chat template leaves out {part}. {fix}, or set model.chat_template."
            )
        if len(self._whole_shapes) < _MAX_SHAPES:
            self._whole_shapes.add(shape)

    @cached_property
    def has_system(self) -> bool:
        """Whether it writes a system message."""
        system = {"role": "system", "content": MARKER}
        return MARKER in self._attempt(Conversation([system, QUESTION]))

    @cached_property
    def has_reasoning(self) -> bool:
        """Whether it writes `reasoning_content`, if only in some turns or when asked to think."""
        thinking = {"role": "assistant", "content": "a", "reasoning_content": _THOUGHT}
        calling = {**thinking, "content": "", "tool_calls": [PROBE_CALL]}
        options = dict.fromkeys(THINKING_SWITCHES, True)
        chats = (Conversation([QUESTION, turn], options=options) for turn in (thinking, calling))
        return any(_THOUGHT in self._attempt(chat, as_prompt=False) for chat in chats)

    @cached_property
    def lists_tools(self) -> bool:
        """Whether it shows the model its tools."""
        return _PROBE_NAME in self._attempt(Conversation([QUESTION], [PROBE_TOOL]))

    @property
    def writes_calls(self) -> bool:
        """Whether it writes a call and its result."""
        return self._call_needs is not None

    @cached_property
    def _call_needs(self) -> _CallNeeds | None:
        silence = {"role": "assistant", "content": ""}
        result = {"role": "tool", "name": _PROBE_NAME, "content": _THOUGHT}
        with_call, without = (
            Conversation([QUESTION, turn, result], [PROBE_TOOL])
            for turn in ({**silence, "tool_calls": [PROBE_CALL]}, silence)
        )
        found = []
        for json_arguments, ids in product((False, True), repeat=2):
            text = self._attempt(with_call, _CallNeeds(json_arguments, ids))
            # One that expects JSON text may print a dict as Python does.
            is_written = _THOUGHT in text and "{'text': " not in text
            if is_written and text != self._attempt(without, _CallNeeds()):
                found.append(_CallNeeds(json_arguments, ids, MARKER in text))
        return max(found, key=lambda needs: needs.shows_arguments, default=None)

    @cached_property
    def _has_developer(self) -> bool:
        chat = [{"role": "developer", "content": MARKER}, QUESTION]
        options: dict[str, Any] = {"add_generation_prompt": True, "chat_template": self._dated}
        with suppress(InputError):
            return MARKER in render_chat(self._tokenizer, chat, **options)
        return False

    def _attempt(
        self, chat: Conversation, needs: _CallNeeds | None = None, *, as_prompt: bool = True
    ) -> str:
        """Return the text, or an empty one if the template refuses."""
        with suppress(InputError):
            return self.render(chat, needs, as_prompt=as_prompt)
        return ""

    def _outline(self, message: Message, number: int) -> tuple[Message, list[str]]:
        """Return a message with a marker in the place of each text, and the markers to look for."""
        marker = f"{MARKER}x{number}x"
        if "tool_calls" not in message:
            name = {"name": "a"} if "name" in message else {}
            return {"role": message["role"], "content": marker, **name}, [marker]
        shows_all = self._call_needs is not None and self._call_needs.shows_arguments
        calls = {f"{marker}{i}x": c["function"] for i, c in enumerate(message["tool_calls"])}
        marked = [tool_call("a", {"a": own}) for own in calls]
        outline = {"role": message["role"], "content": "", "tool_calls": marked}
        return outline, [own for own, call in calls.items() if shows_all or call["arguments"]]


def _add_ids(messages: Sequence[dict[str, Any]]) -> None:
    """Mistral's older templates insist on nine letters or digits."""
    numbers = count()
    waiting: list[tuple[Any, str]] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = [(call.get("id"), f"call{next(numbers):05d}") for call in calls]
            message["tool_calls"] = [{**c, "id": w[1]} for c, w in zip(calls, waiting, strict=True)]
        elif message["role"] == "tool" and waiting:
            own = (ids for ids in waiting if ids[0] == message.get("tool_call_id"))
            waiting.remove(ids := next(own, waiting[0]))
            message["tool_call_id"] = ids[1]
