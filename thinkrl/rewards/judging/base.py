"""What a judge is asked, and what every judge offers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from thinkrl.data.records import Episode, Message
from thinkrl.integration.chat.replies import Usage
from thinkrl.rewards.base import Failure
from thinkrl.utils.errors import InputError, suggest
from thinkrl.utils.logging import logger

Text = str | Sequence[Message]


@dataclass(frozen=True)
class Case:
    """An answer to judge, with its prompt and perhaps a reference answer."""

    prompt: Text
    answer: Text
    reference: Any = None

    @classmethod
    def from_episode(cls, episode: Episode, reference_column: str | None) -> "Case":
        """Take all that followed the task's messages as the answer, without its reasoning."""
        task = episode.task
        return cls(
            simplify(task.messages),
            simplify(episode.replies),
            read_column(task.row.columns, reference_column),
        )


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


class Judge(Protocol):
    """A model that fills in forms."""

    usage: Usage

    def ask(self, questions: Sequence[str], form: Form) -> list[Any]:
        """Return, for each question, what `form` makes of the reply, or a `Failure`.

        Raises:
            ChatError: No question could be answered, as with a wrong key or no server.
        """

    def close(self) -> None:
        """Release connections."""


def dismiss(judge: Judge, name: str) -> None:
    """Close a judge, and log under `name` what it used."""
    judge.close()
    if judge.usage.calls:
        logger.info(f"The {name} used {judge.usage}.")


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


def first_failure(results: Sequence[Any]) -> Failure | None:
    """Return the first `Failure` among `results`, if there is one."""
    return next((result for result in results if isinstance(result, Failure)), None)
