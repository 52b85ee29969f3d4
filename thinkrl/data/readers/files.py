"""Reading one file of rows, in the format that its name ends in."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from thinkrl.config.settings import dotted
from thinkrl.data.config import DataSource
from thinkrl.data.readers.bounds import too_large
from thinkrl.data.readers.csv_rows import read_csv
from thinkrl.data.readers.json_rows import read_json
from thinkrl.data.records import Row
from thinkrl.utils import limits
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.text_files import open_text, warn_once

_JSON_FORMATS = (".jsonl", ".json", ".ndjson")
_TABLE_FORMATS = (".csv", ".tsv", ".txt")
TEXT_FORMATS = (*_JSON_FORMATS, *_TABLE_FORMATS)
FORMATS = (*TEXT_FORMATS, ".parquet")

_MAX_ROWS_AT_A_TIME = 1024
_BYTES_AT_A_TIME = 16 * limits.MIB


def format_of(path: Path) -> str:
    """Return the ending that tells a file's format: `.csv` for `Rows.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, source: DataSource, key: str) -> Iterator[Row | InputError]:
    """Yield a file's rows, or the error of one that is broken, and report any blank ones.

    Args:
        path: The file.
        source: How its text is to be read.
        key: The source's place in the config, such as `data.train`, for messages.
    """
    kind = format_of(path)
    if kind not in FORMATS:
        raise InputError(f"{path}: unknown file type. Save it as one of {', '.join(FORMATS)}.")
    if kind not in _TABLE_FORMATS:
        refuse_options(source, key, f"a {kind} file", "delimiter", "header_line")
    if kind == ".parquet":
        refuse_options(source, key, "a .parquet file", "encoding")
        yield from numbered(_read_parquet(path), path)
        return
    num_blank = num_blank_between = 0
    with open_text(path, source.encoding, dotted(key, "encoding")) as text:
        rows = read_json(text, path) if kind in _JSON_FORMATS else read_csv(text, path, source, key)
        for row in rows:
            if row is None:
                num_blank += 1
            else:
                num_blank_between = num_blank
                yield row
    # Blank lines after the last row are just how some programs end a file.
    if num_blank_between:
        what = "blank rows" if kind in _JSON_FORMATS else "blank rows and repeated headers"
        warn_once(f"{path} blank", f"{path}: {what} are left out: {num_blank_between}.")


def refuse_options(source: DataSource, key: str, what: str, *names: str) -> None:
    """Raise an `InputError` if one of the source's keys `names` is set."""
    for name in names:
        if getattr(source, name) is not None:
            raise InputError(f"{dotted(key, name)} has no effect on {what}. Remove it.")


def numbered(rows: Iterable[Any], name: str | Path) -> Iterator[Row]:
    """Give each of `rows` its place, for sources that have no lines."""
    return (Row(row, f"{name}, row {number}") for number, row in enumerate(rows, start=1))


def _read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        # With a buffer, a row group is not read whole.
        with pyarrow.parquet.ParquetFile(path, buffer_size=limits.MIB, pre_buffer=False) as file:
            num_read = 0
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                row_size = group.total_byte_size // max(group.num_rows, 1) + 1
                if row_size > limits.MAX_ROW_SIZE:
                    raise too_large(f"{path}, row {num_read + 1} or soon after")
                size = min(_BYTES_AT_A_TIME // row_size + 1, _MAX_ROWS_AT_A_TIME)
                for batch in file.iter_batches(size, row_groups=[index]):
                    yield from batch.to_pylist()
                num_read += group.num_rows
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(
            f"{path} is not a readable Parquet file: {first_line(error)} Write it again."
        ) from error
