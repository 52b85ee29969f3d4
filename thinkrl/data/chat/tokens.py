"""Tokenising rendered text, in which only the template's own control tokens are such."""

import re
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from thinkrl.data.chat.json_calls import UNREADABLE, read_json_calls
from thinkrl.data.chat.messages import Conversation
from thinkrl.data.records import Message
from thinkrl.utils.errors import InputError
from thinkrl.utils.reasoning import ANY_MARK
from thinkrl.utils.tokenizer import users_tokens

# What transformers puts around a control token that is to stay text.
_BEFORE, _, _AFTER = mark_control_tokens("a", re.compile("a")).partition("a")
_CALL_TAGS = "</?tool_call>"
_OF_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
_LEAST_CUT, _CHARACTERS_PER_TOKEN = 2**16, 4
_ANCHORS = ("\n", "0", "a")


class ChatTokens:
    """Marks the control tokens that a conversation's texts spell, and tokenises them as text.

    Args:
        tokenizer: The model's tokenizer.
        source: Its chat template. The added tokens in that count as control tokens too.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, source: str) -> None:
        self._tokenizer = tokenizer
        declared = getattr(tokenizer, "chat_control_tokens", None) or ()
        controls = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if (token.special or token.content in source or token.content in declared)
            and len(token.content.strip()) > 1
            and token.content not in users_tokens(tokenizer)
        ]
        unknown = tokenizer.unk_token
        if unknown in controls:
            spelled = tokenizer.encode(unknown, add_special_tokens=False, split_special_tokens=True)
            if tokenizer.unk_token_id in spelled:
                controls.remove(unknown)
        longest_first = sorted(controls, key=len, reverse=True)
        # Other models have marks of their own, such as <|begin_of_thought|>.
        own = (re.escape(token) for token in longest_first if _OF_REASONING.search(token))
        self._marks = "|".join([ANY_MARK.pattern, *own])
        self._controls = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def escape(self, chat: Conversation) -> Conversation:
        """Return a conversation whose texts cannot pass for the template's."""
        messages = [self._escape_message(message) for message in chat.messages]
        return Conversation(messages, self._marked(chat.tools), self._marked({**chat.options}))

    def encode(self, text: str) -> list[int]:
        """Return the tokens of what a template wrote for an escaped conversation."""
        token_ids: list[int]
        if _BEFORE not in text and _AFTER not in text:
            token_ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
            return token_ids
        try:
            token_ids = encode_marked_chat(self._tokenizer, text)
        except ValueError as error:
            raise InputError(f"its text holds a control token ({error}). Remove it.") from error
        return token_ids

    def _escape_message(self, message: Message) -> Message:
        escaped: dict[str, Any] = self._marked(dict(message))
        content = message["content"]
        if message["role"] == "assistant" and isinstance(content, str):
            # Some data sets write a call into the text, just as the model is to.
            calls = read_json_calls(content)[1] if "<tool_call>" in content else []
            has_call = bool(calls) and calls[0]["function"]["name"] != UNREADABLE
            kept = f"{self._marks}|{_CALL_TAGS}" if has_call else self._marks
            pieces = enumerate(re.split(f"({kept})", content))
            escaped["content"] = "".join(p if i % 2 else self._marked(p) for i, p in pieces)
        return escaped

    def _marked(self, value: Any) -> Any:
        return mark_control_tokens(value, self._controls)


def encode_within(encode: Callable[[str], list[int]], limit: int | None, text: str) -> list[int]:
    """Return a text's tokens, or only twice `limit` of them if it is far longer than that.

    A tokenizer takes over a hundred bytes of memory for each byte of text.
    """
    size = max(_LEAST_CUT, _CHARACTERS_PER_TOKEN * 2 * (limit or 0))
    while limit is not None and size < len(text):
        if len(token_ids := encode(text[:size])) > 2 * limit:
            return token_ids[: 2 * limit]
        size *= 2
    return encode(text)


def encode_after(
    encode: Callable[[str], list[int]], prompt: str, prompt_ids: list[int], text: str
) -> list[int]:
    """Return the tokens with which a model writes `text`, once it has been given a prompt's.

    Encoding both at once may merge their ends, and the text alone may get a space in front.
    """
    for start in (prompt, *_ANCHORS):
        before = prompt_ids if start is prompt else encode(start)
        if (whole := encode(start + text))[: len(before)] == before:
            return whole[len(before) :]
    return encode(text)
