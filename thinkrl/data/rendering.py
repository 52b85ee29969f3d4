"""From rows to tokens: renaming the columns, applying the chat template, checking lengths."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from transformers import PreTrainedTokenizerBase

from thinkrl.data.columns import PROMPT_COLUMNS, fill_template, prompt_in
from thinkrl.data.config import TEMPLATE_PLACE, DataConfig
from thinkrl.data.image_places import (
    column_images,
    has_images,
    images_in,
    place_images,
    read_images,
)
from thinkrl.data.images import Image
from thinkrl.data.processor import Processor
from thinkrl.data.records import Message, Row
from thinkrl.utils.errors import InputError, suggest
from thinkrl.utils.tokenizer import encode, render_chat

T = TypeVar("T")


class DroppedRowError(InputError):
    """A row that is counted and left out, instead of stopping the run."""


class Renderer(ABC, Generic[T]):
    """Turns one kind of row into what the trainer consumes.

    Args:
        tokenizer: The model's tokenizer.
        config: The `data` section.
        processor: The model's processor, if it takes images.

    Attributes:
        ignores_images: Whether rows may have images although no model will see them.
    """

    ignores_images: ClassVar[bool] = False

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        config: DataConfig,
        processor: Processor | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.processor = processor
        self.config = config
        self.wraps_text = bool(tokenizer.chat_template) if config.chat is None else config.chat

    def __call__(self, row: Row) -> T:
        """Render a row. An `InputError` names the row's place."""
        try:
            return self.render(self._with_images(self._renamed(row)))
        except InputError as error:
            raise type(error)(f"{row.place}: {error}") from error

    def identity(self, row: Row) -> str:
        """Return what makes two rows the same problem, for keeping splits apart."""
        try:
            columns = self._with_images(self._renamed(row)).columns
            prompt = self.find_prompt(columns)
            images = [] if self.processor is None else column_images(columns)
            return json.dumps([prompt, *images] if images else prompt, default=_content_of)
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from error

    @abstractmethod
    def render(self, row: Row) -> T:
        """Render a row whose columns have their expected names."""

    def find_prompt(self, columns: Mapping[str, Any]) -> str | list[Message]:
        """Return the prompt: from the template, or the first of the usual columns in the row."""
        if (template := self.config.prompt_template) is not None:
            prompt = fill_template(template, columns, "data.prompt_template")
            if columns.keys().isdisjoint(TEMPLATE_PLACE.findall(template)):
                raise InputError(
                    "data.prompt_template names no column, so every row would get the same prompt. "
                    f"Put one of these in braces: {', '.join(map(str, columns))}."
                )
            return prompt
        name = next((name for name in PROMPT_COLUMNS if name in columns), None)
        if name is None:
            raise InputError(
                f"no prompt column among: {', '.join(map(str, columns))}. "
                "Name yours with data.columns.prompt=NAME."
            )
        return prompt_in(columns, name)

    def as_messages(self, prompt: str | list[Message]) -> list[Message]:
        """Return the prompt as a conversation, with the configured system message."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.config.system_prompt is None or messages[0]["role"] == "system":
            return list(messages)
        return [{"role": "system", "content": self.config.system_prompt}, *messages]

    def as_text(self, prompt: str) -> str:
        """Return a text prompt after the configured system message."""
        return "\n\n".join(message["content"] for message in self.as_messages(prompt))

    def overlong_error(self, cause: str, fix: str) -> InputError:
        """Return what to raise for a row that does not fit, by `data.overlong`."""
        is_dropped = self.config.overlong == "drop"
        return DroppedRowError(cause) if is_dropped else InputError(f"{cause} {fix}")

    def check_length(self, length: int, limit: int) -> None:
        """Refuse or drop a sequence with its answer that is too long, unless it is to be cut."""
        if length > limit and self.config.overlong != "truncate":
            raise self.overlong_error(
                f"the row is too long: it has {length} tokens, and the limit is {limit}.",
                fix="Raise train.max_length, or set data.overlong to drop or truncate.",
            )

    def show_images(self, messages: Sequence[Message], columns: Mapping[str, Any]) -> list[Message]:
        """Return a conversation with the pictures of the row's columns in their places."""
        if self.processor is None:
            return list(messages)
        return place_images(messages, column_images(columns))

    def expand(self, text: str, messages: Sequence[Message] = ()) -> str:
        """Return the rendered text of `messages` with the tokens of each of their images."""
        return text if self.processor is None else self.processor.expand(text, images_in(messages))

    def encode_prompt(self, prompt: str | list[Message]) -> list[int]:
        """Return the tokens after which the model's answer begins."""
        if isinstance(prompt, str) and not self.wraps_text:
            return encode(self.tokenizer, self.expand(self.as_text(prompt)))
        messages, options = self.as_messages(prompt), self.config.chat_template_options
        text = render_chat(self.tokenizer, messages, add_generation_prompt=True, **options)
        return encode(self.tokenizer, self.expand(text, messages), templated=True)

    def _with_images(self, row: Row) -> Row:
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

    def _renamed(self, row: Row) -> Row:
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
