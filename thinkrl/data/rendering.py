"""From rows to tokens: renaming the columns, applying the chat template, checking lengths."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from transformers import PreTrainedTokenizerBase

from thinkrl.data.chat.format import ChatFormat, Prompt
from thinkrl.data.chat.messages import (
    SYSTEM_ROLES,
    Conversation,
    Tool,
    normal_messages,
    normal_tools,
    with_schema_arguments,
)
from thinkrl.data.columns import fill_template, prompt_column, prompt_in
from thinkrl.data.config import TEMPLATE_PLACE, DataConfig
from thinkrl.data.context import OPTIONS, TOOLS, Context, template_options, with_system
from thinkrl.data.image_places import column_images, has_images, read_images
from thinkrl.data.images import Image
from thinkrl.data.processor import Processor
from thinkrl.data.records import Message, Row
from thinkrl.utils.errors import InputError, suggest

T = TypeVar("T")


class DroppedRowError(InputError):
    """A row that is counted and left out, instead of stopping the run."""


class Renderer(ABC, Generic[T]):
    """Turns one kind of row into what the trainer consumes.

    Args:
        tokenizer: The model's tokenizer.
        config: The `data` section.
        processor: The model's processor, if it takes images.
        stop_tokens: The ids that the model declares to end a turn.

    Attributes:
        ignores_images: Whether rows may have images although no model will see them.
        runs_calls: Whether an environment will run the model's tool calls.
        max_tokens: The most tokens in one sequence, if there is a limit.
    """

    ignores_images: ClassVar[bool] = False
    runs_calls = False
    max_tokens: int | None = None

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        config: DataConfig,
        processor: Processor | None = None,
        stop_tokens: Collection[int] = (),
    ) -> None:
        self.tokenizer = tokenizer
        self._stop_tokens = stop_tokens
        self.processor = processor
        self.config = config
        self._wraps_text = bool(tokenizer.chat_template) if config.chat is None else config.chat

    @cached_property
    def chat(self) -> ChatFormat:
        """The model's chat format."""
        return ChatFormat(
            self.tokenizer,
            stop_tokens=self._stop_tokens,
            day=self.config.template_date,
            processor=self.processor,
            runs_calls=self.runs_calls,
            max_tokens=self.max_tokens,
        )

    def __call__(self, row: Row) -> T:
        """Render a row. An `InputError` names the row's place."""
        try:
            return self.render(self._prepared(row))
        except InputError as error:
            raise type(error)(f"{row.place}: {error}") from error

    def identity(self, row: Row) -> str:
        """Return what makes two rows the same problem, for keeping splits apart."""
        try:
            columns = self._prepared(row).columns
            prompt = self.find_prompt(columns)
            images = [] if self.processor is None else column_images(columns)
            return json.dumps([prompt, *images] if images else prompt, default=_content_of)
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from error

    def system_message(self, row: Row) -> str | None:
        """Return the text of the system message that the model is shown with a row, if any."""
        try:
            columns = self.renamed(row).columns
            first = self.as_messages(self.find_prompt(columns), columns)[0]
        except InputError:
            return None
        is_system = first["role"] in SYSTEM_ROLES and isinstance(first["content"], str)
        return first["content"] if is_system else None

    @abstractmethod
    def render(self, row: Row) -> T:
        """Render a row whose columns have their expected names."""

    def find_prompt(self, columns: Mapping[str, Any]) -> str | list[Message]:
        """Return the prompt with its context: from the template, or else the first usual column."""
        if (template := self.config.prompt_template) is not None:
            prompt = fill_template(template, columns, "data.prompt_template")
            if columns.keys().isdisjoint(TEMPLATE_PLACE.findall(template)):
                raise InputError(
                    "data.prompt_template names no column, so every row would get the same prompt. "
                    f"Put one of these in braces: {', '.join(map(str, columns))}."
                )
            return Context(columns, self.config).added_to(prompt)
        if (name := prompt_column(columns)) is None:
            raise InputError(
                f"no prompt column among: {', '.join(map(str, columns))}. "
                "Name yours with data.columns.prompt=NAME."
            )
        return Context(columns, self.config).added_to(prompt_in(columns, name))

    def sources(self, columns: Mapping[str, Any]) -> dict[str, list[str]]:
        """Return the columns that each part of a row comes from, such as its prompt."""
        template, own = self.config.prompt_template, prompt_column(columns)
        named = TEMPLATE_PLACE.findall(template) if template else [own]
        is_text = self.config.chat is False and not isinstance(columns.get(own or ""), list)
        for_template = {} if is_text else self._for_template(columns)
        settings = [name for name in (TOOLS, OPTIONS) if for_template.get(name)]
        images = [name for name in ("images", "image") if columns.get(name)]
        names = [*named, *Context(columns, self.config).values, *settings, *images]
        return {"prompt": [name for name in dict.fromkeys(names) if name in columns]}

    def as_messages(
        self, prompt: str | list[Message], columns: Mapping[str, Any] | None = None
    ) -> list[Message]:
        """Return a prompt in the normal form, with the row's system message or the config's."""
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        system = Context(columns or {}, self.config).system or self.config.system_prompt
        return normal_messages(with_system(given, system))

    def as_text(self, prompt: str, columns: Mapping[str, Any] | None = None) -> str:
        """Return a text prompt after any system message."""
        return "\n\n".join(message["content"] for message in self.as_messages(prompt, columns))

    def conversation(self, messages: Sequence[Message], columns: Mapping[str, Any]) -> Conversation:
        """Return messages in the normal form with a row's tools and template options."""
        own = template_options(self._for_template(columns))
        options = {**self.config.chat_template_options, **own}
        options.pop(TOOLS, None)
        tools = self.tools_for(columns)
        return Conversation([with_schema_arguments(m, tools) for m in messages], tools, options)

    def tools_for(self, columns: Mapping[str, Any]) -> list[Tool]:
        """Return the tools that the model is offered with a row."""
        columns = self._for_template(columns)
        options = {**self.config.chat_template_options, **template_options(columns)}
        return normal_tools(columns.get(TOOLS)) or normal_tools(options.get(TOOLS))

    def is_chat(self, prompt: str | list[Message], columns: Mapping[str, Any]) -> bool:
        """Whether a prompt goes through the chat template, as one with tools does by default."""
        if self._wraps_text or not isinstance(prompt, str):
            return True
        return self.config.chat is None and bool(self.tools_for(columns))

    def counted(self, length: int) -> str:
        """Return a token count as text. A far too long text is not tokenised to its end."""
        is_cut = self.max_tokens is not None and length >= 2 * self.max_tokens
        return f"at least {length}" if is_cut else str(length)

    def overlong_error(self, cause: str, fix: str) -> InputError:
        """Return what to raise for a row that does not fit, by `data.overlong`."""
        is_dropped = self.config.overlong == "drop"
        return DroppedRowError(cause) if is_dropped else InputError(f"{cause} {fix}")

    def check_length(self, length: int, limit: int) -> None:
        """Refuse or drop an offline sequence that is too long, unless it is to be truncated."""
        if length > limit and self.config.overlong != "truncate":
            raise self.overlong_error(
                f"the row is too long: it has {self.counted(length)} tokens, "
                f"and the limit is {limit}.",
                fix="Raise train.max_length, or set data.overlong to drop or truncate.",
            )

    def encode_prompt(
        self, prompt: str | list[Message], columns: Mapping[str, Any] | None = None
    ) -> Prompt:
        """Return the tokens after which the completion begins."""
        columns = columns or {}
        if isinstance(prompt, str) and not self.is_chat(prompt, columns):
            return self.chat.text_prompt(self.as_text(prompt, columns))
        return self.chat.prompt(self.conversation(self.as_messages(prompt, columns), columns))

    def _for_template(self, columns: Mapping[str, Any]) -> Mapping[str, Any]:
        """With no `data.context` at all, a row's tools and options are only for the rewards too."""
        return columns if self.config.context else {}

    def _prepared(self, row: Row) -> Row:
        """Return the row with its columns renamed and its images read."""
        row = self.renamed(row)
        if self.processor is not None:
            if self.config.chat is False and has_images(row.columns):
                raise InputError("its images need the chat template. Remove data.chat=false.")
            return row._replace(columns=read_images(row.columns, row.folder))
        if has_images(row.columns) and not self.ignores_images:
            raise InputError(
                "it has images, but only text is taken here. Train, evaluate or generate with a "
                "vision-language model; one that also runs as a text model needs model.vision={}. "
                "To leave a column of images out, set data.columns.NAME=null."
            )
        return row

    def renamed(self, row: Row) -> Row:
        """Return the row with the columns that `data.columns` names."""
        columns = dict(row.columns)
        for expected, actual in self.config.columns.items():
            if actual is None:
                columns.pop(expected, None)
                continue
            if actual not in row.columns:
                raise InputError(
                    f"data.columns.{expected} names '{actual}', but there is no such column. "
                    f"{suggest(actual, row.columns)}"
                )
            columns[expected] = row.columns[actual]
        return row._replace(columns=columns)


def _content_of(value: Any) -> str:
    return value.digest if isinstance(value, Image) else str(value)
