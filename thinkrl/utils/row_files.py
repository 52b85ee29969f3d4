"""Writing rows in the format that a file's name ends in."""

import csv
import gzip
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from thinkrl.utils.errors import InputError
from thinkrl.utils.jsonl import encode_line
from thinkrl.utils.logging import logger

Rows = Sequence[Mapping[str, Any]]

FORMATS = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
_LINES = ("", ".jsonl", ".ndjson")
# A spreadsheet would run such a cell as a formula. A signed number is none.
_FORMULA = re.compile(r"'*(?:(?![+-]?[\d.,]+\Z)\s*[=+\-@]|[\t\r\n])")


def check_format(path: Path) -> None:
    """Refuse a name whose format cannot be written. One without an ending is JSON Lines."""
    if _format_of(path) not in (*FORMATS, *_LINES):
        raise InputError(f"--out: {path} must end in one of {', '.join(FORMATS)}.")


def is_json_lines(path: Path) -> bool:
    """Return whether rows can be written to this file a line at a time."""
    return path.suffix.lower() in _LINES


def encode_rows(rows: Rows, path: Path) -> bytes:
    """Return the content of a file of that name. One that ends in `.gz` is compressed."""
    match kind := _format_of(path):
        case ".parquet":
            content = _as_parquet(rows)
        case ".csv" | ".tsv":
            content = _as_table(rows, "," if kind == ".csv" else "\t")
        case ".json":
            content = b"[\n" + b",\n".join(encode_line(row).rstrip() for row in rows) + b"\n]\n"
        case _:
            content = b"".join(map(encode_line, rows))
    return gzip.compress(content) if path.suffix.lower() == ".gz" else content


def unescaped(cell: str) -> str:
    """Remove the apostrophe that keeps a spreadsheet from running a cell as a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _names(rows: Rows) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _as_text(value: Any) -> str | None:
    is_text = value is None or isinstance(value, str)
    text = value if is_text else json.dumps(value, ensure_ascii=False, default=str)
    return None if text is None else str(text.encode(errors="backslashreplace").decode())


def _as_table(rows: Rows, delimiter: str) -> bytes:
    def cell(value: Any) -> str:
        text = _as_text(value) or ""
        return f"'{text}" if isinstance(value, str) and _FORMULA.match(text) else text

    names, file = _names(rows), io.StringIO()
    lines: tuple[list[Any], ...] = (names, *([row.get(name) for name in names] for row in rows))
    csv.writer(file, delimiter=delimiter).writerows(map(cell, line) for line in lines)
    # Without the mark, Excel takes UTF-8 for a code page.
    return file.getvalue().encode("utf-8-sig")


def _as_parquet(rows: Rows) -> bytes:
    import pyarrow
    import pyarrow.parquet

    def written(columns: Mapping[str, Any]) -> bytes:
        pyarrow.parquet.write_table(pyarrow.table(columns), sink := pyarrow.BufferOutputStream())
        return bytes(sink.getvalue())

    columns = {}
    for name in _names(rows):
        columns[name] = [row.get(name) for row in rows]
        try:
            written({name: columns[name]})
        except (pyarrow.ArrowException, OverflowError, UnicodeError):
            logger.warning(
                f"Parquet has no one type for the column '{name}', so it is written as text."
            )
            columns[name] = list(map(_as_text, columns[name]))
    return written(columns)
