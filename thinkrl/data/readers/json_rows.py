"""Rows in JSON: one to a line, in an array, or indented one after the other."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from thinkrl.data.readers.bounds import bounded_lines, too_deep, too_large
from thinkrl.data.records import Row
from thinkrl.utils import limits
from thinkrl.utils.errors import InputError

_BLOCK_SIZE = 2**16
# A byte-order mark turns up between rows when files are joined.
_SPACE = " \t\n\ufeff"
_NOT_SPACE = re.compile(f"[^{_SPACE}]")
_ARRAY_OR_INDENTED = re.compile(r"\s*(\[|\{[ \t]*\n)")
_LONGEST_TOKEN = len(r"\ud83d\ude00")
_decode = json.JSONDecoder().raw_decode


def read_json(text: TextIO, path: Path) -> Iterator[Row | InputError | None]:
    """Yield the rows, the error of each line that is broken, and None for each blank one.

    The content tells the form, since `datasets` and pandas write JSON Lines under a .json name.
    """
    is_spread = _ARRAY_OR_INDENTED.match(text.read(_BLOCK_SIZE).lstrip(_SPACE))
    text.seek(0)
    return _read_values(_Cursor(text, path)) if is_spread else _read_lines(text, path)


def _read_lines(text: TextIO, path: Path) -> Iterator[Row | InputError | None]:
    for number, line in enumerate(bounded_lines(text, path), start=1):
        content, place = line.lstrip("\ufeff").rstrip(), f"{path}, line {number}"
        try:
            yield Row(json.loads(content), place) if content else None
        except (ValueError, RecursionError) as error:
            yield _refusal(place, error)


def _read_values(cursor: "_Cursor") -> Iterator[Row]:
    is_array = cursor.skip("[")
    number = 0
    while cursor.peek() and not (is_array and cursor.peek() == "]"):
        number += 1
        # A whole array may be on one line.
        place = f"{cursor.place}, row {number}"
        yield Row(cursor.value(), place)
        if is_array and not cursor.skip(","):
            break
    if is_array and not cursor.skip("]"):
        problem = "a row must be followed by ',' or ']'" if cursor.peek() else "the file is cut off"
        raise InputError(f"{cursor.place}: not valid JSON ({problem}). Repair the list.")
    if cursor.peek():
        raise InputError(
            f"{cursor.place}: more follows the end of the list. Write one list of rows, or one "
            'object to a line, such as {"prompt": "..."}.'
        )


class _Cursor:
    """A position in JSON text, of which little more than the current value is held.

    ijson cannot take its place: it refuses NaN, and tells no line for a row or a fault.
    """

    def __init__(self, text: TextIO, path: Path) -> None:
        self._text, self._path = text, path
        self._held, self._index, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """Move past white space, and return the next character, or nothing at the end."""
        while (found := _NOT_SPACE.search(self._held, self._index)) is None:
            self._move_to(len(self._held))
            if not self._read_on():
                return ""
        self._move_to(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        """Move past `character` if it comes next."""
        is_next = self.peek() == character
        self._index += is_next
        return is_next

    def value(self) -> Any:
        """Parse the value that starts here, reading on for as long as it is unfinished."""
        while True:
            try:
                value, end = _decode(self._held, self._index)
            except json.JSONDecodeError as error:
                is_at_end = error.pos >= len(self._held) - _LONGEST_TOKEN
                if (is_at_end or error.msg.startswith("Unterminated")) and self._read_on():
                    continue
                self._move_to(error.pos)
                raise _refusal(self.place, error, with_column=False) from error
            except (ValueError, RecursionError) as error:
                raise _refusal(self.place, error) from error
            self._move_to(end)
            return value

    def _move_to(self, index: int) -> None:
        self._line += self._held.count("\n", self._index, index)
        self._index = index

    def _read_on(self) -> bool:
        size = len(self._held) - self._index
        if size > limits.MAX_ROW_SIZE:
            raise too_large(self.place)
        # Doubling keeps the repeated parsing of a long value linear.
        more = self._text.read(min(max(size, _BLOCK_SIZE), limits.MAX_ROW_SIZE + 1 - size))
        if more:
            self._held, self._index = self._held[self._index :] + more, 0
        return bool(more)


def _refusal(place: str, error: Exception, *, with_column: bool = True) -> InputError:
    if isinstance(error, RecursionError):
        return too_deep(place)
    if not isinstance(error, json.JSONDecodeError):
        return InputError(f"{place}: a number has too many digits. Put it in quotes.")
    column = f", column {error.colno}" if with_column else ""
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    return InputError(
        f"{place}: not valid JSON ({error.msg.removesuffix(' at')}{column}"
        f"{f', at {found!r}' if found else ''}). Repair or remove that line."
    )
