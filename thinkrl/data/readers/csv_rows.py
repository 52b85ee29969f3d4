"""Rows in a table of text, as spreadsheets save it. Every value stays text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from thinkrl.config.settings import dotted
from thinkrl.data.config import DataSource
from thinkrl.data.readers.bounds import bounded_lines, too_large
from thinkrl.data.readers.layouts import USUAL_COLUMNS, plain_name
from thinkrl.data.records import Row
from thinkrl.utils import limits
from thinkrl.utils.errors import InputError
from thinkrl.utils.row_files import unescaped
from thinkrl.utils.text_files import warn_once

_DELIMITERS = ",;\t|"
_LINES_TO_LOOK_AT = 200
_MAX_TITLE_ROWS = 20
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n?', re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"-?\d[\d.\s]*,\d+")
_MESSAGES_AS_TEXT = re.compile(r"\[\s*\{\s*'(role|content|from)'\s*:")


class _Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def extent(self) -> int:
        """The number of the last cell that is filled."""
        return max(number for number, cell in enumerate(self.cells, start=1) if cell.strip())

    @property
    def num_usual(self) -> int:
        return sum(plain_name(cell[:100]) in USUAL_COLUMNS for cell in self.cells)


def read_csv(
    text: TextIO, path: Path, source: DataSource, key: str
) -> Iterator[Row | InputError | None]:
    """Yield each row, its error if it is broken, or None if it is blank or repeats the header."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_SIZE))
    lines = bounded_lines(text, path)
    first = source.header_line or 1
    start = list(islice(lines, first - 1, first - 1 + _LINES_TO_LOOK_AT))
    # Of delimiters that fit equally well, the first wins.
    delimiters = source.delimiter or ("" if ".csv" in path.name.lower() else "\t") + _DELIMITERS
    if start and not source.header_line and (hint := _EXCEL_HINT.fullmatch(start[0])):
        delimiters, start, first = source.delimiter or hint[1], start[1:], 2
    delimiter, index = _find_layout(start, delimiters, may_have_title=not source.header_line)
    if any(line.strip(f" \n{delimiter}") for line in start[:index]):
        warn_once(
            f"{path} title",
            f"{path}: the column names are on line {first + index}, so all up to line "
            f"{first + index - 1} is left out as a title. If that is wrong, set "
            f"{dotted(key, 'header_line')}.",
        )
    if index < len(start):
        # Spaces after the delimiter are layout only if the header has them too.
        is_spaced = f"{delimiter} " in start[index] and not re.search(
            rf"{re.escape(delimiter)}\S", start[index]
        )
        records = _records(chain(start[index:], lines), delimiter, is_spaced, first + index, path)
        yield from _rows(records, delimiter, path, key)


def _records(
    lines: Iterator[str], delimiter: str, is_spaced: bool, first: int, path: Path
) -> Iterator[_Record]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = first
    try:
        for cells in reader:
            yield _Record(line, cells)
            line = first + reader.line_num
    except csv.Error as error:
        place = f"{path}, line {line}"
        if "field limit" in str(error):
            raise too_large(place) from error
        raise InputError(f"{place}: not valid CSV ({error!s}). Check its quotes.") from error


def _find_layout(lines: Sequence[str], delimiters: str, may_have_title: bool) -> tuple[str, int]:
    """Return the delimiter that makes the best table of `lines`, and the index of its header."""
    layouts = []
    for delimiter in delimiters:
        records: list[_Record] = []
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # It is reported when the rows are read.
            index = 0
            for cells in reader:
                if "".join(cells).strip():
                    records.append(_Record(index, cells))
                index = reader.line_num
        if not records:
            return delimiter, len(lines)
        header, *rows = records[_count_title_rows(records) if may_have_title else 0 :]
        width = len(header.cells)
        fit = sum(len(row.cells) == width for row in rows) / len(rows) if rows else 1
        score = (header.num_usual, width > 1, -header.line, fit)
        layouts.append((score, delimiter, header.line))
    _, delimiter, index = max(layouts, key=lambda layout: layout[0])
    return delimiter, index


def _count_title_rows(records: Sequence[_Record]) -> int:
    """A title is narrower than the table, or else stands above a row of usual column names."""
    for index, record in enumerate(records[:_MAX_TITLE_ROWS]):
        is_widest = all(above.extent < record.extent for above in records[:index])
        if record.num_usual > 1 or (record.num_usual and is_widest):
            return index
    return next((n for n, record in enumerate(records[:_MAX_TITLE_ROWS]) if record.extent > 1), 0)


def _rows(
    records: Iterator[_Record], delimiter: str, path: Path, key: str
) -> Iterator[Row | InputError | None]:
    header = next(records)
    names = _column_names(header, path)
    widths = {len(names), len(header.cells)}
    for count, (line, cells) in enumerate(records):
        if not "".join(cells).strip() or (cells == header.cells and len(names) > 1):
            yield None
            continue
        place = f"{path}, line {line}"
        if count == 0 and len(cells) > len(names):
            # Some programs end each row with a delimiter, but not the header.
            widths.add(len(cells))
        if len(cells) not in widths or "".join(cells[len(names) :]).strip():
            yield InputError(
                f"{place}: {len(cells)} values under {len(names)} column names. Give each column "
                f"a name and a value, and quote any that holds {delimiter!r}. If the names are not "
                f"on line {header.line}, set {dotted(key, 'header_line')}; for another "
                f"delimiter, {dotted(key, 'delimiter')}."
            )
            continue
        row = Row(dict(zip(names, map(unescaped, cells), strict=False)), place)
        _warn_of_suspect_values(row, delimiter, path)
        yield row


def _column_names(header: _Record, path: Path) -> list[str]:
    names = list(header.cells)
    while names and not names[-1].strip():
        names.pop()
    # pandas writes its index without a name.
    names = [name if name.strip() else f"column_{n}" for n, name in enumerate(names, start=1)]
    if repeated := next((name for name, count in Counter(names).items() if count > 1), None):
        raise InputError(
            f"{path}, line {header.line}: two columns are named '{repeated}'. Rename one."
        )
    return names


def _warn_of_suspect_values(row: Row, delimiter: str, path: Path) -> None:
    if next(iter(row.columns.values())) in ("Total", "TOTAL", "Grand Total"):
        warn_once(f"{path} total", f"{row.place}: if this is a row of totals, remove it.")
    for name, value in row.columns.items():
        if delimiter == ";" and _DECIMAL_COMMA.fullmatch(value):
            warn_once(
                f"{path} comma",
                f"{row.place}: {value!r:.40} in '{name}' may have a decimal comma. It is kept as "
                "it is. For the math reward, set its decimal_mark to ','.",
            )
        elif _MESSAGES_AS_TEXT.match(value):
            warn_once(
                f"{path} messages",
                f"{row.place}: '{name}' looks like a list of messages as Python prints it, and is "
                "read as text. To use it as a conversation, write it as JSON.",
            )
