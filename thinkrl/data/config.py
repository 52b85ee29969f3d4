"""The `data` section of a config."""

import codecs
import re
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    WrapValidator,
    field_validator,
    model_validator,
)

from thinkrl.config.settings import Settings
from thinkrl.utils.logging import logger

BUILTIN_PREFIX = "builtin:"
SOURCE_COLUMN = "source_name"
"""The column in which a row of a mix has the name of its source."""
TEXT_OPTIONS = ("encoding", "delimiter", "header_line")
# Braces after a command, as in \boxed{answer}, are LaTeX's: they match without a group.
TEMPLATE_PLACE = re.compile(r"\\[A-Za-z]{2,}(?:\{[^{}]*\})+|\{([^{}\n\"]+)\}")


class DataSource(Settings):
    """Where rows come from. A plain string stands for `{path: ...}`."""

    path: str
    """A file, a folder, a hub id or `builtin:NAME`."""
    # These three are not stored at their defaults, so that older runs keep their stored form.
    name: str | None = Field(default=None, pattern=r"^[\w.-]+$", exclude_if=lambda own: not own)
    """In a list of sources, its name in the metrics. By default, that of its file or data set."""
    weight: PositiveFloat | None = Field(default=None, exclude_if=lambda own: not own)
    """In a list of training sources, its share of the rows that are drawn, up to a factor. If none
    has a weight, their sizes decide; otherwise it is 1 by default."""
    columns: dict[str, str] = Field(default_factory=dict, exclude_if=lambda own: not own)
    """As `data.columns`, for this source alone."""
    subset: str | None = None
    """The configuration of a hub data set, such as `main` for openai/gsm8k."""
    split: str | None = None
    """The split of a folder or hub data set. By default `train`, and `test` or `validation`."""
    limit: PositiveInt | None = None
    """Read only this many rows."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The settings of a built-in task."""
    encoding: str | None = None
    """The encoding of a text file that is not Unicode, such as `cp1251` or `gbk`."""
    delimiter: str | None = None
    """The character between a table's columns, or `tab`. By default it is found."""
    header_line: PositiveInt | None = None
    """The line that holds a table's column names. By default it is found."""

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, name: str | None) -> str | None:
        try:
            # Python also has codecs that do not give text, such as base64.
            "".encode(name or "utf-8")
        except (LookupError, UnicodeError):
            raise ValueError(f"'{name}' is no encoding. Use one like cp1252 or gbk.") from None
        return codecs.lookup(name).name if name else None

    @field_validator("delimiter")
    @classmethod
    def _is_one_character(cls, delimiter: str | None) -> str | None:
        delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '" \r\n'):
            raise ValueError(f"{delimiter!r} cannot divide columns. Use one like ';', or tab.")
        return delimiter

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        if isinstance(value, str | Path):
            return {"path": str(value)}
        if isinstance(value, dict) and isinstance(value.get("path"), Path):
            return {**value, "path": str(value["path"])}
        return value

    @model_validator(mode="after")
    def _reject_unused_keys(self) -> Self:
        is_keyword = self.path.lower() in ("auto", "none", "null") and self.path != "auto"
        if is_keyword and not Path(self.path).exists():
            raise ValueError(f"there is no source '{self.path}'. Did you mean auto, or null?")
        if self.path == "auto":
            reason = "unless a path is given (data.eval_rows limits the held-out rows)"
            self.reject_unused(reason, "subset", "split", "limit", *TEXT_OPTIONS)
        if self.path.startswith(BUILTIN_PREFIX):
            self.reject_unused("on a built-in task", *TEXT_OPTIONS)
        if self.options and not self.path.startswith(BUILTIN_PREFIX):
            raise ValueError("only a built-in task takes 'options'. Remove them.")
        return self


def _one_or_several(value: Any, _: Any) -> DataSource | tuple[DataSource, ...]:
    """A plain union would report the faults of both forms."""
    if not isinstance(value, list | tuple):
        source = DataSource.model_validate(value)
        source.reject_unused("unless the source is in a list", "name", "weight")
        return source
    sources = TypeAdapter(tuple[DataSource, ...]).validate_python(value)
    if not sources or any(source.path == "auto" for source in sources):
        raise ValueError("a list needs one or more sources, and 'auto' is none.")
    named = tuple(own.model_copy(update={"name": own.name or _name_of(own)}) for own in sources)
    names = [source.name for source in named]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two sources are named '{repeated[0]}'. Give each its own name.")
    return named


def _name_of(source: DataSource) -> str:
    path = source.path.removeprefix(BUILTIN_PREFIX).removesuffix(".gz")
    parts = (Path(path).stem, source.subset, source.split)
    return re.sub(r"[^\w.-]", "_", "_".join(filter(None, parts))) or "rows"


Sources = Annotated[DataSource | tuple[DataSource, ...], WrapValidator(_one_or_several)]


class CurriculumConfig(Settings):
    """Which prompts to pass over, as they have nothing left to teach. `true` takes the defaults."""

    solved_after: PositiveInt = 1
    """A prompt is solved once all its completions have been right on this many visits in a row."""
    solved_reward: float | None = None
    """A completion is right from this reward on. By default, each reward must give 1 or more,
    and the whole group must score the same."""
    retry: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The chance that a solved prompt is tried again when its turn comes, in case it is lost."""


class Shot(Settings):
    """A worked example."""

    prompt: str
    completion: str


class DataConfig(Settings):
    """What to train and evaluate on, and how rows become tokens."""

    train: Sources = DataSource(path=f"{BUILTIN_PREFIX}arithmetic")
    """The training rows: a source, or a list of sources to mix."""
    eval: Sources | None = DataSource(path="auto")
    """The held-out rows: a source or a list. `auto` takes a built-in task's eval split, and
    otherwise holds out a tenth of each source's prompts. Null turns evaluation off."""
    eval_rows: PositiveInt = 256
    """Evaluate on at most this many rows of each source."""
    curriculum: CurriculumConfig | None = Field(default=None, exclude_if=lambda own: not own)
    """Pass over prompts that are always solved."""
    columns: dict[str, str | None] = Field(default_factory=dict)
    """Your column for each expected one, such as `{prompt: question, answer: label}`. Null
    leaves a column out."""
    prompt_template: str | None = None
    """Builds the prompt from a row: each `{column}` in it is replaced with that column."""
    context: tuple[str, ...] = ("system", "system_prompt", "history", "input", "context", "passage")
    """The columns that reach the model with the prompt, in rows that have them. `system` and
    `system_prompt` are a system message, `history` lists earlier turns, and any other follows
    the question. `[]` also leaves out a row's `tools` and `chat_template_kwargs`. Alpaca's
    `instruction` always has its `system`, `history` and `input`."""
    examples: tuple[Shot, ...] = ()
    """Worked examples that the model sees before each prompt that it answers."""
    system_prompt: str | None = None
    """A system message for rows that have none."""
    chat: bool | None = None
    """Whether a text prompt becomes a user message. By default, if the model has a template."""
    chat_template_options: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    template_date: date | None = None
    """Today's date, for chat templates that write it. By default, the day that the run began."""
    overlong: Literal["error", "drop", "truncate"] = "error"
    """What to do with a row that is too long. Dropped rows are counted. Only offline
    algorithms can truncate, which cuts the end off."""
    check_rows: PositiveInt | None = 20_000
    """Tokenise and check this many training rows before the model loads: the first that the run
    will use, and besides them the longest and the unusual ones. Null checks every row."""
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

    @property
    def train_sources(self) -> tuple[DataSource, ...]:
        """`train`, as a list of one or more.

        :meta private:
        """
        return self.train if isinstance(self.train, tuple) else (self.train,)

    @property
    def is_eval_auto(self) -> bool:
        """Whether the held-out rows follow from the training rows.

        :meta private:
        """
        return isinstance(self.eval, DataSource) and self.eval.path == "auto"

    @property
    def eval_sources(self) -> tuple[DataSource, ...]:
        """Where held-out rows come from, apart from any that are taken from the training rows.

        :meta private:
        """
        if self.is_eval_auto:
            built_in = (own for own in self.train_sources if own.path.startswith(BUILTIN_PREFIX))
            return tuple(own.model_copy(update={"split": None, "limit": None}) for own in built_in)
        return self.eval if isinstance(self.eval, tuple) else (self.eval,) if self.eval else ()

    def is_split(self, source: DataSource) -> bool:
        """Return whether rows of a training source are held out.

        :meta private:
        """
        return self.is_eval_auto and not source.path.startswith(BUILTIN_PREFIX)

    def for_bare_prompts(self) -> Self:
        """Return the settings for rows that hold just a `prompt`, as from the command line."""
        template = self.prompt_template
        if template is not None and len(set(TEMPLATE_PLACE.findall(template)) - {""}) > 1:
            logger.warning(
                "data.prompt_template has several places, so --prompt is sent without it. "
                "Write the whole prompt."
            )
            template = None
        if template is not None:
            template = TEMPLATE_PLACE.sub(lambda at: "{prompt}" if at[1] else at[0], template)
            logger.info("--prompt goes into data.prompt_template: %r", template)
        return self.model_copy(update={"columns": {}, "prompt_template": template})

    @model_validator(mode="after")
    def _reject_unused_keys(self) -> Self:
        if self.streaming:
            self.reject_unused("when streaming, which checks 10 x eval_rows rows", "check_rows")
        else:
            self.reject_unused("unless data.streaming is true", "shuffle_buffer")
        if not self.num_workers:
            self.reject_unused("while data.num_workers is 0", "prefetch")
        return self

    @field_validator("prompt_template")
    @classmethod
    def _has_a_place(cls, template: str | None) -> str | None:
        if template is not None and not any(TEMPLATE_PLACE.findall(template)):
            raise ValueError("every row would get the same prompt. Add a place like {question}.")
        return template

    @field_validator("train")
    @classmethod
    def _is_not_auto(cls, source: Sources) -> Sources:
        if isinstance(source, DataSource) and source.path == "auto":
            raise ValueError("only data.eval can be 'auto'. Name a file, a folder or a hub id.")
        return source

    @field_validator("eval")
    @classmethod
    def _has_no_weights(cls, sources: Sources | None) -> Sources | None:
        for source in sources if isinstance(sources, tuple) else ():
            source.reject_unused("on held-out rows, of which each counts once", "weight")
        return sources

    @field_validator("curriculum", mode="before")
    @classmethod
    def _from_switch(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value
