"""Rows from Python: `datasets` sets, data frames, lists of dicts and other iterables."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack
from itertools import islice
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from thinkrl.data.config import DataSource
from thinkrl.data.readers.hub import rows_of_object
from thinkrl.data.readers.layouts import USUAL_COLUMNS
from thinkrl.data.readers.sources import STREAMS
from thinkrl.training.inputs.folder import InputFolder
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.imports import passed_from_python

_MOST_GENERATED = 2_000_000
_FILE = "rows.jsonl"


def stored_sources(value: Any, key: str, folder: InputFolder, cleanup: ExitStack) -> Any:
    """Return `data.train` or `data.eval` with a path in the place of each object."""
    if (
        type(value) is dict
        and value
        and all(map(_is_dataset, value.values()))
        and "path" not in value
    ):
        # As TRL's `eval_dataset` may be.
        value = [{"name": name, "path": rows} for name, rows in value.items()]
    if not isinstance(value, list | tuple) or not value or not all(map(_is_source, value)):
        return _stored(value, key, folder, cleanup)
    sources = []
    for number, entry in enumerate(value):
        source = _stored(entry, f"{key}.{number}", folder, cleanup)
        # A stored file's own name would say nothing.
        sources.append(source if source is entry else {"name": f"rows_{number}", **source})
    return sources


def _is_dataset(value: Any) -> bool:
    return hasattr(value, "features")


def _is_source(entry: Any) -> bool:
    """Tell an entry of a list of sources from a row."""
    if not isinstance(entry, Mapping) or hasattr(entry, "save_to_disk"):
        return True
    is_named = "path" in entry and USUAL_COLUMNS.isdisjoint(entry)
    return is_named or entry.keys() <= DataSource.model_fields.keys()


def _stored(source: Any, key: str, folder: InputFolder, cleanup: ExitStack) -> Any:
    is_section = isinstance(source, Mapping) and not hasattr(source, "save_to_disk")
    section = dict(source) if is_section else {"path": source}
    if "path" not in section and section and all(isinstance(v, list) for v in section.values()):
        raise InputError(f"{key} is a dict of columns. Pass datasets.Dataset.from_dict of it.")
    rows: Any = section.get("path")
    is_rows = isinstance(rows, Iterable) or (
        isinstance(rows, Sized) and hasattr(rows, "__getitem__")
    )
    if isinstance(rows, str | PathLike | DataSource) or not is_rows:
        return source
    if not isinstance(rows, Sized | Iterator):
        STREAMS[path := passed_from_python(key)] = rows
        cleanup.callback(STREAMS.pop, path, None)
        return section | {"path": path}
    if hasattr(rows, "save_to_disk") and not _has_transform(rows):
        return section | {"path": str(_store_dataset(rows, key, folder))}
    return section | {
        "path": str(_store_list(_as_list(rows, key, section.get("limit")), key, folder))
    }


def _has_transform(dataset: Any) -> bool:
    return not isinstance(dataset, Mapping) and dataset.format["type"] == "custom"


def _as_list(rows: Any, key: str, limit: Any) -> list[Mapping[str, Any]]:
    if hasattr(rows, "notna"):
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    elif not isinstance(rows, Iterable):
        rows = map(rows.__getitem__, range(len(rows)))
    most = None if isinstance(rows, Sized) else _MOST_GENERATED + 1
    most = limit if isinstance(limit, int) else most
    listed = list(islice(rows_of_object(rows, key), most))
    if not listed:
        raise InputError(f"{key} has no rows. If it is a generator, it may have been used up.")
    if limit is None and len(listed) == most:
        raise InputError(
            f"{key} has given over {_MOST_GENERATED:,} rows, and may be endless. Pass "
            "datasets.IterableDataset.from_generator(FUNCTION), which is read as a stream."
        )
    return listed


def _store_list(rows: list[Mapping[str, Any]], key: str, folder: InputFolder) -> Path:
    """JSON keeps each value's own type, where Arrow would give a column one. Images need Arrow."""

    def write(path: Path) -> None:
        with (path / _FILE).open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(dict(row), default=_plain) + "\n" for row in rows)

    try:
        return folder.add("rows", write) / _FILE
    except TypeError:
        import datasets
        import pyarrow

    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        try:
            columns[name] = [row.get(name) for row in rows]
            datasets.Dataset.from_dict({name: columns[name]})
        except (pyarrow.ArrowException, TypeError, ValueError) as error:
            raise InputError(
                f"{key}: the column {name!r} cannot be stored ({first_line(error):.100}). Give it "
                "text, numbers, lists, dicts or images, and look any other object up in the reward."
            ) from error
    return _store_dataset(datasets.Dataset.from_dict(columns), key, folder)


def _store_dataset(dataset: Any, key: str, folder: InputFolder) -> Path:
    from datasets.utils import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    if not len(dataset):
        raise InputError(f"{key} has no rows.")
    with ExitStack() as cleanup:
        if not are_progress_bars_disabled():
            disable_progress_bars()
            cleanup.callback(enable_progress_bars)
        # The other files hold a fingerprint that may differ each time a `map` is run.
        return folder.add("rows", dataset.with_format(None).save_to_disk, hashed="*.arrow")


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else fspath(value)
