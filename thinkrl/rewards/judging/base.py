"""What a judge is asked, what every judge offers, and the judge on a chat server."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from thinkrl.data.records import Message
from thinkrl.integration.chat.client import ChatClient, ChatConfig, ChatError
from thinkrl.integration.chat.replies import Usage
from thinkrl.integration.http.client import map_in_threads
from thinkrl.rewards.base import Failure
from thinkrl.utils.errors import InputError, suggest

Text = str | Sequence[Message]


@dataclass(frozen=True)
class Case:
    """A completion to judge, with its prompt and perhaps a reference answer."""

    prompt: Text
    completion: Text
    reference: Any = None


@dataclass(frozen=True)
class Form:
    """The shape of a reply: a JSON object with one field.

    Attributes:
        field: The field's name.
        schema: The JSON schema of its value. With an `enum`, a local judge need not write at all.
        convert: Checks the value and returns what it means, or raises `ValueError`.
    """

    field: str
    schema: Mapping[str, Any]
    convert: Callable[[Any], Any]

    @classmethod
    def choice(cls, field: str, kind: str, options: Sequence[Any]) -> "Form":
        """Return the form whose value is one of `options`, all of the JSON type `kind`."""

        def convert(value: Any) -> Any:
            for option in options:
                # As text, "7" passes for 7, while true does not pass for 1.
                if str(value).lower() == str(option).lower():
                    return option
            raise ValueError(f"its '{field}' is {value!r:.40}, which is not among {list(options)}")

        return cls(field, {"type": kind, "enum": list(options)}, convert)

    @property
    def object_schema(self) -> dict[str, Any]:
        """The schema of the whole reply."""
        return strict_object({self.field: self.schema})

    def read(self, reply: Any) -> Any:
        """Return what a parsed reply means, or raise `ValueError`."""
        if not isinstance(reply, dict) or self.field not in reply:
            raise ValueError(f"it has no '{self.field}': {reply!r:.80}")
        return self.convert(reply[self.field])


class Judge(ABC):
    """A model that replies in a given form."""

    usage: Usage

    def ask(self, questions: Sequence[str], form: Form) -> list[Any]:
        """Return, for each question, what `form` makes of the reply, or a `Failure`.

        Raises:
            ChatError: No question could be answered, as with a wrong key or no server.
        """
        replies = self._replies(list(dict.fromkeys(questions)), form)
        return [r if isinstance(r := replies[q], Failure) else form.read(r) for q in questions]

    def close(self) -> None:  # noqa: B027
        """Release connections."""

    @abstractmethod
    def _replies(self, questions: Sequence[str], form: Form) -> dict[str, Any]:
        """Map each of some distinct questions to a parsed reply that fits, or a `Failure`."""


class ServedJudge(Judge):
    """Makes one greedy call for each question."""

    def __init__(self, config: ChatConfig, max_new_tokens: int) -> None:
        self._client = ChatClient(config)
        self._max_new_tokens = max_new_tokens
        self.usage = self._client.usage

    def close(self) -> None:
        self._client.close()

    def _replies(self, questions: Sequence[str], form: Form) -> dict[str, Any]:
        num_threads = self._client.config.max_concurrent
        replies = map_in_threads(lambda text: self._ask_one(text, form), questions, num_threads)
        return dict(zip(questions, replies, strict=True))

    def _ask_one(self, question: str, form: Form) -> Any:
        try:
            reply = self._client.complete(
                [{"role": "user", "content": question}],
                max_new_tokens=self._max_new_tokens,
                schema=form.object_schema,
                check=form.read,
            )
        except ChatError as error:
            if error.is_general:
                raise
            return Failure(str(error))
        return json.loads(reply.text)


def strict_object(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Return an object's schema in the closed form that strict structured output demands."""
    return {
        "type": "object",
        "properties": dict(properties),
        "required": list(properties),
        "additionalProperties": False,
    }


def simplify(text: Text) -> Text:
    """Return a conversation of one plain message as that message's text."""
    if not isinstance(text, str) and len(text) == 1 and not text[0].get("tool_calls"):
        content = text[0]["content"]
        return content if isinstance(content, str) else text
    return text


def read_column(columns: Mapping[str, Any], name: str | None) -> Any:
    """Return a column that the user named, or None if they named none."""
    if name is None:
        return None
    if name not in columns:
        raise InputError(f"there is no column '{name}'. {suggest(name, columns)}")
    if columns[name] is None:
        raise InputError(f"'{name}' is empty. Fill it in, or remove the row.")
    return columns[name]
