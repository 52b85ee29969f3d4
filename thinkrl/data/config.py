"""The `data` section of a config."""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from thinkrl.utils.settings import Settings

BUILTIN_PREFIX = "builtin:"
# Braces after a command, as in \boxed{answer}, are LaTeX's: they match without a group.
TEMPLATE_PLACE = re.compile(r"\\[A-Za-z]{2,}(?:\{[^{}]*\})+|\{([A-Za-z_]\w*)\}")


class DataSource(Settings):
    """Where rows come from. A plain string stands for `{path: ...}`."""

    path: str
    """A file, a folder, a hub id or `builtin:NAME`."""
    subset: str | None = None
    """The configuration of a hub data set, such as `main` for openai/gsm8k."""
    split: str | None = None
    """The split of a folder or hub data set. By default `train`, and `test` or `validation`."""
    limit: PositiveInt | None = None
    """Read only this many rows."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The settings of a built-in task."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        if isinstance(value, str | Path):
            return {"path": str(value)}
        if isinstance(value, dict) and isinstance(value.get("path"), Path):
            return {**value, "path": str(value["path"])}
        return value

    @model_validator(mode="after")
    def _reject_idle_keys(self) -> Self:
        if self.path == "auto":
            reason = "unless a path is given (data.eval_rows limits the held-out rows)"
            self.reject_unused(reason, "subset", "split", "limit")
        if self.options and not self.path.startswith(BUILTIN_PREFIX):
            raise ValueError("only a built-in task takes 'options'. Remove them.")
        return self


class Shot(Settings):
    """A worked example."""

    prompt: str
    completion: str


class DataConfig(Settings):
    """What to train and evaluate on, and how rows become tokens."""

    train: DataSource = DataSource(path=f"{BUILTIN_PREFIX}arithmetic")
    """The training rows."""
    eval: DataSource | None = DataSource(path="auto")
    """The held-out rows. `auto` takes a built-in task's eval split, and otherwise holds out a
    tenth of the training prompts. Null turns evaluation off."""
    eval_rows: PositiveInt = 256
    """Evaluate on at most this many rows."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Your column for each expected one, such as `{prompt: question, answer: label}`."""
    prompt_template: str | None = None
    """Builds the prompt from a row: each `{column}` in it is replaced with that column."""
    examples: tuple[Shot, ...] = ()
    """Worked examples that the model sees before each prompt that it answers."""
    system_prompt: str | None = None
    """A system message for rows that have none."""
    chat: bool | None = None
    """Whether a text prompt becomes a user message. By default, if the model has a template."""
    chat_template_options: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    overlong: Literal["error", "drop", "truncate"] = "error"
    """What to do with a row that is too long. Dropped rows are counted. Only offline
    algorithms can truncate, which cuts the end off."""
    shuffle: bool = True
    """Visit the rows in a new order in each epoch."""
    streaming: bool = False
    """Read rows as they are needed instead of holding them in memory."""
    shuffle_buffer: PositiveInt = 10_000
    """When streaming, how many rows are shuffled together."""
    num_workers: NonNegativeInt = 0
    """Processes that tokenise rows ahead of the trainer. They do not change the order."""
    prefetch: PositiveInt = 16
    """Rows that each worker keeps ready."""

    def for_bare_prompts(self) -> Self:
        """Return the settings for rows that hold just a `prompt`, as from the command line."""
        places = set(TEMPLATE_PLACE.findall(self.prompt_template or "")) - {""}
        template = self.prompt_template if places == {"prompt"} else None
        return self.model_copy(update={"columns": {}, "prompt_template": template})

    @field_validator("prompt_template")
    @classmethod
    def _has_a_place(cls, template: str | None) -> str | None:
        if template is not None and not any(TEMPLATE_PLACE.findall(template)):
            raise ValueError("every row would get the same prompt. Add a place like {question}.")
        return template

    @field_validator("train")
    @classmethod
    def _is_not_auto(cls, source: DataSource) -> DataSource:
        if source.path == "auto":
            raise ValueError("only data.eval can be 'auto'. Name a file, a folder or a hub id.")
        return source
