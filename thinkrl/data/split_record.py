"""The record of which rows a run held out, and of the prompts that it trains on."""

import base64
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkrl.config.run_layout import CONFIG, SPLIT
from thinkrl.data.records import Row
from thinkrl.utils.errors import InputError, first_line

FORMAT_VERSION = 1
_STORED_KEY = np.dtype(">i8")


@dataclass(frozen=True, eq=False)
class SplitRecord:
    """A split of `data.train`, as hashes.

    Attributes:
        held_out_rows: The `row_digest` of each held-out row. No setting changes these.
        held_out_keys: The hashes of their prompts, which still find a row that was edited.
        train_keys: `[N]`, the sorted hashes of the training prompts. Of a stream, only the first.
        rows_read: For a stream, how many of its first rows were split.
    """

    held_out_rows: tuple[str, ...]
    held_out_keys: frozenset[int]
    train_keys: NDArray[np.int64]
    rows_read: int | None = None

    def trains_on(self, key: int | None) -> bool:
        """Return whether a prompt with this hash is among the training rows."""
        at = len(self.train_keys) if key is None else np.searchsorted(self.train_keys, key)
        return bool(at < len(self.train_keys) and self.train_keys[at] == key)

    def to_json(self) -> str:
        """Return the text of its file."""
        packed = base64.b64encode(self.train_keys.astype(_STORED_KEY).tobytes()).decode()
        values = {
            "format_version": FORMAT_VERSION,
            "held_out_rows": self.held_out_rows,
            "held_out_prompts": sorted(self.held_out_keys),
            "rows_read": self.rows_read,
            "train_prompts": packed,
        }
        return json.dumps(values) + "\n"


def row_digest(row: Row) -> str:
    """Return a hash of all that a row holds, whatever its place and the order of its columns."""
    text = json.dumps(_plain(row.columns), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _plain(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    # The text of an array is abridged, and that of a decoded image holds its address.
    content = value.tobytes() if hasattr(value, "tobytes") else value
    return hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else str(value)


def read_split(run: Path) -> SplitRecord | None:
    """Return the split that a run has stored, or None if it has stored none."""
    path = run / SPLIT
    if not path.is_file():
        return None
    try:
        values = json.loads(path.read_bytes())
        if values["format_version"] <= FORMAT_VERSION:
            rows, keys = tuple(values["held_out_rows"]), frozenset(values["held_out_prompts"])
            train_keys = np.frombuffer(base64.b64decode(values["train_prompts"]), _STORED_KEY)
            return SplitRecord(rows, keys, train_keys.astype(np.int64), values["rows_read"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged ({first_line(error)}). Restore it, or delete it to have the "
            f"held-out rows worked out from {CONFIG}."
        ) from error
    raise InputError(f"{path}: it was written by a newer release. Upgrade ThinkRL.")
