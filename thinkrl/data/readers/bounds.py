"""Holding rows to the limits on size and nesting."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from thinkrl.data.records import Row
from thinkrl.utils import limits
from thinkrl.utils.errors import InputError


def too_large(place: str) -> InputError:
    """Return the refusal of a row that is past the limit on size."""
    return InputError(
        f"{place}: the row is larger than the limit of {limits.MAX_ROW_SIZE // limits.MIB} MiB. "
        "Check that rows end where they should, or keep large content in files of its own."
    )


def too_deep(place: str) -> InputError:
    """Return the refusal of a row that is past the limit on nesting."""
    return InputError(
        f"{place}: lists and objects are nested more than {limits.MAX_NESTING} deep, which is the "
        "limit. Flatten the value, or store it as text."
    )


def bounded_lines(text: TextIO, path: Path) -> Iterator[str]:
    """Yield a file's lines, without ever holding more of one than a row may be."""
    for number, line in enumerate(iter(partial(text.readline, limits.MAX_ROW_SIZE + 1), ""), 1):
        if len(line) > limits.MAX_ROW_SIZE:
            raise too_large(f"{path}, line {number}")
        yield line


def check_row(row: Row) -> None:
    """Raise an `InputError` if the row has no named columns, or is too large or too deep."""
    if not isinstance(row.columns, dict):
        raise InputError(
            f"{row.place}: expected an object with named columns, such as "
            f'{{"prompt": "..."}}, but found {type(row.columns).__name__}.'
        )
    size, values = 0, list(row.columns.values())
    for _ in range(limits.MAX_NESTING):
        inner: list[Any] = []
        for value in values:
            if isinstance(value, (str, bytes)):
                size += len(value)
            elif isinstance(value, dict):
                inner += value.values()
            elif isinstance(value, (list, tuple)):
                inner += value
        if size > limits.MAX_ROW_SIZE:
            raise too_large(row.place)
        if not inner:
            return
        values = inner
    raise too_deep(row.place)
