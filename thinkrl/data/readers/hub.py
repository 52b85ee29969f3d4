"""Reading folders and hub data sets, whose splits the `datasets` library finds."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from thinkrl.config.settings import dotted
from thinkrl.data.config import TEXT_OPTIONS, DataSource
from thinkrl.data.readers.files import TEXT_FORMATS, format_of, numbered, read_file, refuse_options
from thinkrl.data.records import Row
from thinkrl.utils.errors import InputError, first_line

_USUAL_SPLITS = {"train": ("train",), "eval": ("test", "validation", "eval")}


def read_dataset(
    source: DataSource, role: str, key: str, streaming: bool
) -> Iterator[Row | InputError]:
    """Return the rows of the split that `source` names, or else of the usual one for `role`."""
    import datasets

    folder = Path(source.path).expanduser()
    is_saved = (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()
    with _loading(source, key):
        files = _text_files(folder, source) if folder.is_dir() and not is_saved else None
    if files:
        paths = files[_choose_split(files, source, role, key)]
        return (row for path in paths for row in read_file(path, source, key))
    refuse_options(source, key, f"'{source.path}', which datasets reads", *TEXT_OPTIONS)
    if is_saved:
        refuse_options(source, key, f"'{source.path}', which save_to_disk wrote", "subset")
    location = str(folder) if folder.is_dir() else source.path
    with _loading(source, key):
        if is_saved:
            loaded = datasets.load_from_disk(location)
        else:
            loaded = datasets.load_dataset(location, source.subset, streaming=streaming)  # nosec B615
    name = source.path
    if isinstance(loaded, dict):
        split = _choose_split(loaded, source, role, key)
        loaded, name = loaded[split], f"{source.path} ({split})"
    else:
        refuse_options(source, key, f"'{source.path}', which was saved without splits", "split")
    return numbered(_rows_of(_with_image_files(loaded), name), name)


def rows_of_object(rows: Any, name: str) -> Iterator[Mapping[str, Any]]:
    """Yield the rows of a `datasets` set, or of any iterable of dicts."""
    for row in _rows_of(rows, name) if hasattr(rows, "iter") else rows:
        if not isinstance(row, Mapping):
            raise InputError(f"{name}: a row is a dict of columns, but one is {row!r:.60}.")
        yield row


@contextmanager
def _loading(source: DataSource, key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            f"{key}: could not load '{source.path}' as a folder or a hub data set: "
            f"{first_line(error)} Check the name, and {dotted(key, 'subset')} if it has several."
        ) from error


def _text_files(folder: Path, source: DataSource) -> dict[str, list[Path]] | None:
    """Return each split's files if they are JSON or CSV, in which `datasets` would retype text."""
    import datasets

    builder = datasets.load_dataset_builder(str(folder), source.subset)
    # With `field`, the folder's card says that the rows are inside an object.
    if builder.name not in ("csv", "json") or getattr(builder.config, "field", None):
        return None
    files = {str(split): [*map(Path, own)] for split, own in builder.config.data_files.items()}
    is_ours = all(format_of(path) in TEXT_FORMATS for own in files.values() for path in own)
    return files if is_ours else None


def _choose_split(splits: Mapping[str, Any], source: DataSource, role: str, key: str) -> str:
    wanted = (source.split,) if source.split else _USUAL_SPLITS[role]
    split = next((name for name in wanted if name in splits), None)
    if split is None:
        raise InputError(
            f"{key}: '{source.path}' has no split '{wanted[0]}'. "
            f"Set {dotted(key, 'split')} to one of: {', '.join(splits)}."
        )
    return split


def _with_image_files(dataset: Any) -> Any:
    """Keep images as their files' bytes: decoded, a data set's images would fill the memory."""
    import datasets

    if not isinstance(dataset, datasets.Dataset):
        return dataset
    features = dataset.features.copy()
    items = [getattr(feature, "feature", feature) for feature in features.values()]
    images = [item for item in items if isinstance(item, datasets.Image)]
    for image in images:
        image.decode = False
    # `cast_column` would write a copy of a column of lists beside the user's files.
    info = datasets.DatasetInfo(features=features)
    return datasets.Dataset(dataset.data, info, fingerprint="undecoded") if images else dataset


def _rows_of(dataset: Any, name: str) -> Iterator[dict[str, Any]]:
    try:
        # Iterated directly in a `DataLoader` worker, a stream would give only that worker's shards.
        for columns in dataset.iter(batch_size=256):
            for values in zip(*columns.values(), strict=True):
                yield dict(zip(columns, values, strict=True))
    except Exception as error:
        raise InputError(f"Could not read on in {name}: {first_line(error)}") from error
