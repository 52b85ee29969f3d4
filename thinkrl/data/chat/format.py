"""The one object through which conversations become tokens, and completions become messages."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property, partial
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from thinkrl.data.chat import supplied
from thinkrl.data.chat.call_forms import CallReader, find_reader
from thinkrl.data.chat.json_calls import Calls, read_json_calls
from thinkrl.data.chat.messages import SYSTEM_ROLES, Conversation, Tool, is_trained
from thinkrl.data.chat.template import MARKER, PROBE_CALL, PROBE_TOOL, QUESTION, ChatTemplate
from thinkrl.data.chat.tokens import ChatTokens, encode_after, encode_within
from thinkrl.data.chat.turns import transcript_text, turn_text, with_reasoning_placed
from thinkrl.data.image_places import images_in
from thinkrl.data.processor import Processor
from thinkrl.data.records import Message, Trace
from thinkrl.utils import reasoning
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger
from thinkrl.utils.sequences import common_prefix_length
from thinkrl.utils.tokenizer import decode, encode, find_stop_tokens, needs_parts


class Prompt(NamedTuple):
    """What a server would give the model.

    Attributes:
        token_ids: The tokens.
        opening: The mark with which they have opened the model's reasoning, or an empty string.
    """

    token_ids: tuple[int, ...]
    opening: str


class ChatFormat:
    """Renders and parses for one tokenizer, so that training and sampling cannot disagree.

    Args:
        tokenizer: The model's tokenizer.
        stop_tokens: The ids that the model declares to end a turn, besides the tokenizer's.
        day: The date that the template writes.
        processor: The model's processor, if it takes images.
        runs_calls: Whether the model's calls will be run. A form that cannot be read is then
            replaced by JSON.
        max_tokens: The most that a sequence may have. One far beyond is not tokenised to its end.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        stop_tokens: Collection[int] = (),
        day: date | None = None,
        processor: Processor | None = None,
        runs_calls: bool = False,
        max_tokens: int | None = None,
    ) -> None:
        self._tokenizer, self._processor, self._runs_calls = tokenizer, processor, runs_calls
        self._declared_stop_tokens = stop_tokens
        self._plain = ChatTemplate(tokenizer, self._source_for(None), day)
        self._own_for_tools = ChatTemplate(tokenizer, self._source_for([PROBE_TOOL]), day)
        self._tokens = ChatTokens(tokenizer, self._plain.source + self._own_for_tools.source)
        self._encode = partial(encode_within, self._tokens.encode, max_tokens)
        self._encode_text = partial(encode_within, partial(encode, tokenizer), max_tokens)

    def prompt(self, chat: Conversation, start: int = 0) -> Prompt:
        """Return the prompt of the assistant's next turn.

        Args:
            chat: The conversation so far.
            start: How many of its messages were shown in an earlier prompt, and may be left out.
        """
        template, chat = self._prepared(chat)
        template.check_shows(chat, start)
        text = template.render(chat, as_prompt=True)
        return _prompt(self._encode(self._expand(text, chat.messages)), text)

    def text_prompt(self, text: str) -> Prompt:
        """Return the prompt of a text that is formatted already, and keeps its control tokens."""
        return _prompt(self._encode_text(self._expand(text)), text)

    def traces(self, chat: Conversation, start: int) -> list[Trace]:
        """Return the sequences that train the assistant's turns, from the message at `start` on.

        Each turn follows the tokens of its served prompt, and ends in one stop token. It extends
        the sequence so far if that is still the prompt's start, and otherwise begins another.
        """
        template, chat = self._prepared(chat)
        traces: list[Trace] = []
        shown = 0
        for index in (i for i, m in enumerate(chat.messages) if i >= start and is_trained(m)):
            history = chat.with_messages(*chat.messages[:index])
            template.check_shows(history, shown)
            prompt, shown = template.render(history, as_prompt=True), index + 1
            text = turn_text(template, history, prompt, chat.messages[index])
            prompt = self._expand(prompt, history.messages)
            prompt_ids = self._encode(prompt)
            own = encode_after(self._encode, prompt, prompt_ids, text)
            ended = self._until_stop_token(own, prompt_ids)
            own = ended or own + self._end_of_turn(template, chat, index)
            mask = [False] * len(prompt_ids) + [True] * len(own)
            if traces and traces[-1].token_ids == tuple(prompt_ids[: len(traces[-1].token_ids)]):
                earlier = traces.pop().loss_mask
                mask[: len(earlier)] = earlier
            images = images_in(history.messages)
            traces.append(Trace((*prompt_ids, *own), tuple(mask), images=images))
        return traces

    def text_trace(self, prompt: str, completion: str, *, keep_tail: bool = False) -> Trace:
        """Return a formatted text that ends in one stop token, or with `keep_tail` as it does."""
        prompt_ids = self._encode_text(self._expand(prompt))
        own = encode_after(self._encode_text, prompt, prompt_ids, self._expand(completion))
        if not (ended := self._until_stop_token(own)):
            own += self._eos
        token_ids = (*prompt_ids, *(ended if ended and not keep_tail else own))
        # Nothing predicts the first token.
        return Trace(token_ids, tuple(t >= max(1, len(prompt_ids)) for t in range(len(token_ids))))

    def transcript(self, chat: Conversation) -> Trace:
        """Return a whole conversation as a reward model is served it, with its last turn marked."""
        history = chat.with_messages(*chat.messages[:-1])
        prompt_ids = self.prompt(history).token_ids
        text = transcript_text(*self._prepared(chat))
        token_ids = tuple(self._encode(self._expand(text, chat.messages)))
        start = max(1, min(common_prefix_length(prompt_ids, token_ids), len(token_ids) - 1))
        mask = tuple(position >= start for position in range(len(token_ids)))
        return Trace(token_ids, mask, images=images_in(chat.messages))

    def read_calls(self, text: str, opening: str, tools: Sequence[Tool]) -> tuple[str, Calls]:
        """Return a completion up to its first call, and its calls. None in its reasoning counts.

        Args:
            text: What the model wrote, without the stop token.
            opening: That of its `Prompt`.
            tools: What it was offered.
        """
        start = reasoning.end_of_reasoning(text)
        if not tools or (opening and not start) or self._for_tools[1] is None:
            return text, []
        content, calls = self._for_tools[1](reasoning.reply_of(text), tools)
        return (text[:start] + content, calls) if calls else (text, [])

    def parse(self, text: str, opening: str = "", tools: Sequence[Tool] = ()) -> Message:
        """Return the message that a completion spells. The arguments are those of `read_calls`."""
        text, calls = self.read_calls(text, opening, tools)
        message: dict[str, object] = {"role": "assistant", "content": text}
        if reasoning.ANY_MARK.search(opening + text):
            thought, message["content"] = reasoning.split_thought(opening + text)
            message |= {"reasoning_content": thought} if thought else {}
        if calls:
            message |= {"content": str(message["content"]).strip(), "tool_calls": calls}
        return message

    def as_history(self, text: str, opening: str, tools: Sequence[Tool]) -> Message:
        """Return a completion as a client would send it back. See `read_calls`."""
        if (self._for_tools[0] if tools else self._plain).has_reasoning:
            return self.parse(text, opening, tools)
        # A template that knows only content gets the reasoning there, to keep or to drop.
        text, calls = self.read_calls(text, opening, tools)
        message = {"role": "assistant", "content": opening + (text.rstrip() if calls else text)}
        return {**message, "tool_calls": calls} if calls else message

    @cached_property
    def _stop_tokens(self) -> frozenset[int]:
        return find_stop_tokens(self._tokenizer).union(self._declared_stop_tokens)

    @property
    def _eos(self) -> list[int]:
        return [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]

    @cached_property
    def _for_tools(self) -> tuple[ChatTemplate, CallReader | None]:
        """The template for conversations with tools, and what reads its calls."""
        own = self._own_for_tools
        reader = self._reader_of(own) if own.writes_calls else None
        keeps_calls = own.writes_calls and (reader is not None or not self._runs_calls)
        if keeps_calls and own.lists_tools:
            return own, reader
        part = "tools" if keeps_calls else "tools and their calls"
        logger.info(f"The chat template has no form for {part} that can be used, so JSON is added.")
        source = supplied.with_tools(
            own.source if own.has_system else supplied.with_system(own.source),
            writes_calls=not keeps_calls,
            needs_parts=needs_parts(self._tokenizer, own.source),
        )
        template = ChatTemplate(self._tokenizer, source, own.day)
        return template, reader if keeps_calls else read_json_calls

    @cached_property
    def _with_system(self) -> ChatTemplate:
        logger.info("The chat template has no system message, so it starts the first question.")
        plain = self._plain
        return ChatTemplate(self._tokenizer, supplied.with_system(plain.source), plain.day)

    def _reader_of(self, template: ChatTemplate) -> CallReader | None:
        history = Conversation([QUESTION], [PROBE_TOOL])
        turn = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}
        try:
            text = turn_text(template, history, template.render(history, as_prompt=True), turn)
        except InputError:
            return None
        for token in self._stop_tokens:
            text = text.partition(decode(self._tokenizer, [token]) or "\0")[0]
        own = getattr(self._tokenizer, "response_template", None)
        return find_reader(reasoning.reply_of(text), PROBE_CALL, [PROBE_TOOL], own)

    def _source_for(self, tools: list[Tool] | None) -> str:
        if not self._tokenizer.chat_template:
            return supplied.plain_template(self._tokenizer)
        try:
            return str(self._tokenizer.get_chat_template(tools=tools))
        except ValueError as error:
            raise InputError(
                "The tokenizer has several chat templates, and no default. Set model.chat_template."
            ) from error

    def _prepared(self, chat: Conversation) -> tuple[ChatTemplate, Conversation]:
        """Return the template that writes a conversation, and what it is to be given."""
        template = self._for_tools[0] if chat.uses_tools else self._plain
        has_system = chat.messages[0]["role"] in SYSTEM_ROLES
        if has_system and template is self._plain and not template.has_system:
            template = self._with_system
        if template not in (self._plain, self._own_for_tools) or not self._tokenizer.chat_template:
            supplied.note_supplied(self._tokenizer, template.source)
        messages = (with_reasoning_placed(template, message) for message in chat.messages)
        return template, self._tokens.escape(chat.with_messages(*messages))

    def _expand(self, text: str, messages: Sequence[Message] = ()) -> str:
        processor = self._processor
        return text if processor is None else processor.expand(text, images_in(messages))

    def _until_stop_token(self, token_ids: list[int], prompt_ids: Sequence[int] = ()) -> list[int]:
        """Cut after the first of the stop tokens that end a text. Without one, return nothing."""
        ends = [t + 1 for t, token in enumerate(token_ids) if token in self._stop_tokens]
        rest = token_ids[ends[-1] :] if ends else []
        # Some templates open the assistant's next turn whether they are asked to or not.
        is_opening = rest == list(prompt_ids[len(prompt_ids) - len(rest) :])
        if not ends or not (is_opening or self._is_blank(rest)):
            return []
        while len(ends) > 1 and self._is_blank(token_ids[ends[-2] : ends[-1] - 1]):
            ends.pop()
        return token_ids[: ends[-1]]

    def _is_blank(self, token_ids: Sequence[int]) -> bool:
        return not decode(self._tokenizer, token_ids).strip()

    def _end_of_turn(self, template: ChatTemplate, chat: Conversation, index: int) -> list[int]:
        """Return the stop token with which the template opens the next message, or else EOS."""
        turn: Message = {"role": "assistant", "content": MARKER}
        following: Message = QUESTION
        if "tool_calls" in chat.messages[index]:
            turn = {**turn, "content": "", "tool_calls": [PROBE_CALL]}
            following = {"role": "tool", "name": PROBE_CALL["function"]["name"], "content": "a"}
        with suppress(InputError):
            ended, longer = (
                template.render(chat.with_messages(QUESTION, turn, *more), as_prompt=False)
                for more in ((), (following,))
            )
            after = longer.rpartition(MARKER)[2].removeprefix(ended.rpartition(MARKER)[2])
            if (first := self._encode(after.lstrip())[:1]) and first[0] in self._stop_tokens:
                return first
        return self._eos


def _prompt(token_ids: Sequence[int], text: str) -> Prompt:
    marks = reasoning.opened_by(text)
    return Prompt(tuple(token_ids), marks.opening if marks else "")
