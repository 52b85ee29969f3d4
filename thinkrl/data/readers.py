"""Reading rows from files, folders, the hub and built-in tasks."""

import csv
import inspect
import json
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from thinkrl.data.config import BUILTIN_PREFIX, DataSource
from thinkrl.data.records import Row
from thinkrl.registry import TASK_REGISTRY
from thinkrl.utils.errors import InputError, first_line, nearest

Role = Literal["train", "eval"]

_USUAL_SPLITS = {"train": ("train",), "eval": ("test", "validation", "eval")}
_MAX_CSV_FIELD_CHARACTERS = 2**26


def read_rows(source: DataSource, role: Role, *, streaming: bool = False) -> Iterator[Row]:
    """Yield a source's rows in order. Values keep the type that they have in the file.

    Args:
        source: What to read.
        role: Chooses the split where the source has several and names none.
        streaming: Read a hub data set over the network instead of downloading it first.

    Raises:
        InputError: The source is missing or empty, or a row is broken.
    """
    is_empty = True
    for row in islice(_open(source, role, streaming), source.limit):
        if not isinstance(row.columns, dict):
            raise InputError(
                f"{row.place}: expected an object with named columns, such as "
                f'{{"prompt": "..."}}, but found {type(row.columns).__name__}.'
            )
        is_empty = False
        yield row
    if is_empty:
        raise InputError(f"{source.path} has no rows. Check data.{role}.")


def _open(source: DataSource, role: Role, streaming: bool) -> Iterator[Row]:
    if source.path.startswith(BUILTIN_PREFIX):
        if source.subset or source.split not in (None, "train", "eval"):
            raise InputError(f"data.{role}: a built-in task has only the splits train and eval.")
        task = TASK_REGISTRY[source.path.removeprefix(BUILTIN_PREFIX)]
        try:
            inspect.signature(task).bind("", **source.options)
        except TypeError as error:
            raise InputError(f"data.{role}.options do not fit {source.path}: {error}.") from error
        return _numbered(task(source.split or role, **source.options), source.path)
    path = Path(source.path).expanduser()
    if path.is_file():
        if source.split or source.subset:
            raise InputError(f"data.{role}: a single file has no split or subset. Remove the key.")
        return _read_file(path)
    looks_local = (
        path.suffix.lower() in _FILE_READERS
        or source.path.startswith((".", "/", "~"))
        or len(path.parts) > 2
    )
    if looks_local and not path.is_dir():
        neighbours = [p.name for p in path.parent.iterdir()] if path.parent.is_dir() else []
        match = nearest(path.name, neighbours)
        hint = f"Did you mean {path.parent / match}?" if match else "Check the path."
        raise InputError(f"data.{role}: there is no file or folder {path.absolute()}. {hint}")
    return _read_dataset(source, role, streaming)


def _numbered(rows: Any, name: str | Path) -> Iterator[Row]:
    return (Row(row, f"{name}, row {number}") for number, row in enumerate(rows, start=1))


def _read_file(path: Path) -> Iterator[Row]:
    reader = _FILE_READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"{path}: unknown file type. Use one of {', '.join(_FILE_READERS)}.")
    try:
        yield from reader(path)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Could not read {path}: {first_line(error)}") from error


def _invalid_json(path: Path, line: int, error: json.JSONDecodeError) -> InputError:
    return InputError(
        f"{path}, line {line}: not valid JSON ({error.msg}, column {error.colno}). "
        "Repair or remove that line."
    )


def _read_json_lines(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, start=1):
            if line.strip():
                try:
                    yield Row(json.loads(line.rstrip()), f"{path}, line {number}")
                except json.JSONDecodeError as error:
                    raise _invalid_json(path, number, error) from error


def _read_json(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig") as lines:
        is_array = next((line for line in lines if line.strip()), "").lstrip().startswith("[")
    if not is_array:
        # `datasets` and pandas both write JSON Lines under a .json name.
        return _read_json_lines(path)
    try:
        return _numbered(json.loads(path.read_text(encoding="utf-8-sig")), path)
    except json.JSONDecodeError as error:
        raise _invalid_json(path, error.lineno, error) from error


def _read_csv(path: Path) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CSV_FIELD_CHARACTERS))
    with path.open(encoding="utf-8-sig", newline="") as lines:
        delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
        reader = csv.reader(lines, delimiter=delimiter, strict=True)
        header: list[str] = []
        place = f"{path}, line 1"
        try:
            for cells in reader:
                if any(cells) and not header:
                    header = cells
                    if len(header) == 1 and ";" in header[0]:
                        raise InputError(f"{place}: separate columns with {delimiter!r}, not ';'.")
                    if repeated := [name for name in header if name and header.count(name) > 1]:
                        raise InputError(f"{place}: two columns are named '{repeated[0]}'.")
                elif any(cells):
                    if len(cells) != len(header):
                        raise InputError(
                            f"{place}: {len(cells)} values under {len(header)} column names. "
                            f"Give each column a value, and quote any that holds {delimiter!r}."
                        )
                    yield Row(dict(zip(header, cells, strict=True)), place)
                place = f"{path}, line {reader.line_num + 1}"
        except csv.Error as error:
            raise InputError(f"{place}: not valid CSV ({error}). Check its quotes.") from error


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            batches = file.iter_batches(batch_size=1024)
            yield from _numbered((row for batch in batches for row in batch.to_pylist()), path)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {first_line(error)}") from error


_FILE_READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    ".jsonl": _read_json_lines,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
}


def _read_dataset(source: DataSource, role: Role, streaming: bool) -> Iterator[Row]:
    import datasets

    folder = Path(source.path).expanduser()
    location = str(folder) if folder.is_dir() else source.path
    try:
        if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
            loaded = datasets.load_from_disk(location)
        else:
            loaded = datasets.load_dataset(location, source.subset, streaming=streaming)  # nosec B615
    except Exception as error:
        raise InputError(
            f"data.{role}: could not load '{source.path}' as a folder or a hub data set: "
            f"{first_line(error)} Check the name, and data.{role}.subset if it has several."
        ) from error
    if not isinstance(loaded, dict):
        return _numbered(_rows_of(loaded, source.path), source.path)
    wanted = (source.split,) if source.split else _USUAL_SPLITS[role]
    split = next((name for name in wanted if name in loaded), None)
    if split is None:
        raise InputError(
            f"data.{role}: '{source.path}' has no split '{wanted[0]}'. "
            f"Set data.{role}.split to one of: {', '.join(loaded)}."
        )
    name = f"{source.path} ({split})"
    return _numbered(_rows_of(loaded[split], name), name)


def _rows_of(dataset: Any, name: str) -> Iterator[dict[str, Any]]:
    try:
        # Iterated directly in a `DataLoader` worker, a stream would give only that worker's shards.
        for columns in dataset.iter(batch_size=256):
            for values in zip(*columns.values(), strict=True):
                yield dict(zip(columns, values, strict=True))
    except Exception as error:
        raise InputError(f"Could not read on in {name}: {first_line(error)}") from error
