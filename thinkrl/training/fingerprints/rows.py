"""Hashing all that a run's rows hold, column by column."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from thinkrl.data.config import DataConfig
from thinkrl.data.records import Row
from thinkrl.data.splits import Splits
from thinkrl.utils.digests import READ_BUDGET, digest_of, digest_of_file

_ROWS_AT_A_TIME = 256
_MOST_STREAMED_ROWS = 1024
_MOST_IMAGES = 4096
_IMAGE_FILE = re.compile(r"[^\n\0]{1,1000}\.(png|jpe?g|webp|gif|bmp|tiff?)", re.IGNORECASE)


def data_fingerprints(
    splits: Splits[Any], config: DataConfig, *, takes_images: bool
) -> dict[str, dict[str, str]]:
    """Return the hashes of the training rows and of the held-out ones."""
    prints = {}
    for source, loader in zip(config.train_sources, splits.train.parts.values(), strict=True):
        rows = loader.rows
        if not isinstance(rows, Sequence):
            rows = list(islice(rows, _MOST_STREAMED_ROWS))
        own = _of_rows(rows, takes_images)
        if config.streaming and (path := Path(source.path).expanduser()).exists():
            own["files"] = _digest_of_files(sorted(filter(Path.is_file, [path, *path.rglob("*")])))
        prints[f"data.train ({source.name})" if source.name else "data.train"] = own
    return prints | {"data.eval": _of_rows([item.row for item in splits.eval], takes_images)}


def _of_rows(rows: Sequence[Row], takes_images: bool) -> dict[str, str]:
    digests: dict[str, str] = {}
    remaining = (row.columns for row in rows)
    while chunk := list(islice(remaining, _ROWS_AT_A_TIME)):
        for name in set().union(*chunk):
            label = f"column '{name}'"
            digests[label] = digest_of([digests.get(label), [row.get(name) for row in chunk]])
    if takes_images and (files := list(dict.fromkeys(_image_files(rows)))):
        digests["image files"] = _digest_of_files(files)
    return dict(sorted(digests.items()))


def _image_files(rows: Sequence[Row]) -> Iterator[Path]:
    """Yield the files that rows name. Of very many rows, an evenly spread sample is looked at."""
    for row in rows[:: len(rows) // _MOST_IMAGES + 1]:
        for name in filter(_IMAGE_FILE.fullmatch, _texts(row.columns)):
            places = [(row.folder or Path()) / name, Path(name)]
            if found := next(filter(_is_file, places), None):
                yield found


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # A sentence may end like a file's name, and be too long for one.
        return False


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _digest_of_files(files: Sequence[Path]) -> str:
    return digest_of([digest_of_file(path, READ_BUDGET // len(files)) for path in files])
