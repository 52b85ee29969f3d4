"""Reading rows from files, folders, the hub and built-in tasks."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from thinkrl.config.settings import dotted
from thinkrl.data.config import BUILTIN_PREFIX, SOURCE_COLUMN, DataSource
from thinkrl.data.readers.bounds import check_row
from thinkrl.data.readers.files import FORMATS, format_of, numbered, read_file
from thinkrl.data.readers.hub import read_dataset, rows_of_object
from thinkrl.data.readers.layouts import standardised
from thinkrl.data.records import Row
from thinkrl.registry import TASK_REGISTRY
from thinkrl.utils.errors import InputError, nearest, suggest
from thinkrl.utils.imports import PYTHON_PREFIX, pass_again

Role = Literal["train", "eval"]

STREAMS: dict[str, Iterable[Any]] = {}
"""The streams that have been passed from Python, by the path that stands for each."""


def read_rows(
    source: DataSource,
    role: Role,
    *,
    streaming: bool = False,
    as_saved: bool = False,
    on_broken: Callable[[InputError], None] | None = None,
    key: str | None = None,
) -> Iterator[Row]:
    """Yield a source's rows in order. Values keep the type that they have in the file.

    A column with a name such as `Question ` is also there as `question`, and the rows of other
    tools gain the usual columns.

    Args:
        source: What to read.
        role: Chooses the split where the source has several and names none.
        streaming: Read a hub data set over the network instead of downloading it first.
        as_saved: Add no columns.
        on_broken: Gets the error of each broken row that the next one can be told apart from.
            The row is then left out. By default the error is raised.
        key: What messages call the source, such as `--data`. By default, `data.ROLE`.

    Raises:
        InputError: The source is missing or empty, or a row is broken or past a limit.
    """
    key = key or f"data.{role}"
    is_empty, folder = True, _folder_of(source)
    for read in islice(_open(source, role, key, streaming), source.limit):
        is_empty = False
        try:
            if isinstance(read, InputError):
                raise read
            check_row(read)
            row = Row(read.columns, read.place, folder, source.name or "")
            row = row if as_saved else with_own_columns(row, source)
        except InputError as error:
            if on_broken is None:
                raise
            on_broken(error)
        else:
            yield row
    if is_empty:
        raise InputError(f"{source.path} has no rows. Check {key}.")


def read_sources(sources: Iterable[DataSource], role: Role, **options: Any) -> Iterator[Row]:
    """Yield the rows of one source after the other. The options are those of `read_rows`."""
    return (row for source in sources for row in read_rows(source, role, **options))


def with_own_columns(row: Row, source: DataSource) -> Row:
    """Return a row as it was saved with the usual columns, and those of its source."""
    row, added = standardised(row), {SOURCE_COLUMN: source.name} if source.name else {}
    for expected, actual in source.columns.items():
        if actual not in row.columns:
            raise InputError(
                f"{row.place}: the source's columns.{expected} names '{actual}', but there is no "
                f"such column. {suggest(actual, row.columns)}"
            )
        added[expected] = row.columns[actual]
    return row._replace(columns={**row.columns, **added}) if added else row


def _folder_of(source: DataSource) -> Path | None:
    path = Path(source.path).expanduser()
    if source.path.startswith(BUILTIN_PREFIX) or not path.exists():
        return None
    return path if path.is_dir() else path.parent


def _open(source: DataSource, role: Role, key: str, streaming: bool) -> Iterator[Row | InputError]:
    if source.path.startswith(PYTHON_PREFIX):
        if source.path not in STREAMS:
            raise pass_again(f"{key} is a stream, which")
        return numbered(rows_of_object(STREAMS[source.path], key), key)
    if source.path.startswith(BUILTIN_PREFIX):
        if source.subset or source.split not in (None, "train", "eval"):
            raise InputError(f"{key}: a built-in task has only the splits train and eval.")
        task = TASK_REGISTRY[source.path.removeprefix(BUILTIN_PREFIX)]
        try:
            inspect.signature(task).bind("", **source.options)
        except TypeError as error:
            options = dotted(key, "options")
            raise InputError(f"{options} do not fit {source.path}: {error}.") from error
        return numbered(task(source.split or role, **source.options), source.path)
    path = Path(source.path).expanduser()
    if path.is_file():
        if source.split or source.subset:
            raise InputError(f"{key}: a single file has no split or subset. Remove the key.")
        return read_file(path, source, key)
    looks_local = (
        format_of(path) in FORMATS or source.path.startswith((".", "/", "~")) or len(path.parts) > 2
    )
    if looks_local and not path.is_dir():
        neighbours = [p.name for p in path.parent.iterdir()] if path.parent.is_dir() else []
        match = nearest(path.name, neighbours)
        hint = f"Did you mean {path.parent / match}?" if match else "Check the path."
        raise InputError(f"{key}: there is no file or folder {path.absolute()}. {hint}")
    return read_dataset(source, role, key, streaming)
