"""One cheap pass over more rows than can be tokenised before a run starts."""

import io
import pickle  # nosec B403
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkrl.data.records import Row
from thinkrl.utils.seeding import derive_seed

# A column with more values than this is content, and not a kind of row.
_MAX_CATEGORIES = 64
_MAX_CATEGORY_CHARACTERS = 64


@dataclass(frozen=True, eq=False)
class PackedRows(Sequence[Row]):
    """Rows as one block of bytes, which this process wrote and never stores.

    That takes a fraction of the memory of as many dicts, costs the garbage collector nothing, and
    stays shared with forked workers.

    Attributes:
        data: The rows, one after the other.
        starts: `[N]`, where each begins.
        unpacked: By their start, the rows that hold other objects than JSON's and bytes.
        folder: That of every row.
        source: Likewise.
    """

    data: bytes = field(repr=False)
    starts: NDArray[np.int64]
    unpacked: dict[int, Row]
    folder: Path | None
    source: str

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        """Return the row at a position, or the rows that an array or a slice selects."""
        if isinstance(index, np.ndarray | slice):
            return replace(self, starts=self.starts[index])
        start = int(self.starts[index])
        if start in self.unpacked:
            return self.unpacked[start]
        columns, place = pickle.loads(memoryview(self.data)[start:])  # nosec B301
        return Row(columns, place, self.folder, self.source)


class _PlainPickler(pickle.Pickler):
    """Refuses all but built-in values: a copy of another object need not be the same thing."""

    def reducer_override(self, obj: Any) -> Any:
        raise pickle.PicklingError


class Survey:
    """Holds rows compactly, and notes which of them are the likeliest to hold a fault.

    Args:
        rows: The rows of one source, each with its `Renderer.identity`.

    Attributes:
        rows: The rows, packed.
        keys: `[N]`, a hash of each one's prompt.
    """

    def __init__(self, rows: Iterable[tuple[Row, str]]) -> None:
        data, starts, keys, lengths = io.BytesIO(), array("q"), array("q"), array("q")
        unpacked: dict[int, Row] = {}
        folder, source = None, ""
        self._seen_names: set[tuple[str, ...]] = set()
        self._seen_kinds: dict[str, set[Any]] = defaultdict(set)
        self._first_of_a_kind: list[int] = []
        for row, identity in rows:
            if self._is_new_kind(row.columns):
                self._first_of_a_kind.append(len(starts))
            starts.append(data.tell())
            folder, source = row.folder, row.source
            try:
                _PlainPickler(data).dump((row.columns, row.place))
            except pickle.PicklingError:
                unpacked[starts[-1]] = row
                data.write(b"\0")
            keys.append(derive_seed(identity))
            lengths.append(len(identity))
        self.rows = PackedRows(data.getvalue(), np.asarray(starts), unpacked, folder, source)
        self.keys: NDArray[np.int64] = np.asarray(keys)
        self._prompt_sizes = np.asarray(lengths)
        self._row_sizes = np.diff(starts, append=data.tell())

    def unusual(self, num_longest: int) -> set[int]:
        """Return the positions of the longest prompts and rows, and the first row of each kind."""
        positions = set(self._first_of_a_kind)
        for sizes in (self._prompt_sizes, self._row_sizes):
            positions.update(np.argsort(sizes, kind="stable")[-num_longest:].tolist())
        return positions

    def _is_new_kind(self, columns: Mapping[str, Any]) -> bool:
        """Whether the row has new columns, or a new type or category, such as a task's name."""
        is_new = (names := tuple(columns)) not in self._seen_names
        self._seen_names.add(names)
        for name, value in columns.items():
            seen = self._seen_kinds[name]
            is_sized = isinstance(value, (str, list))
            kind: Any = (type(value), is_sized and not value)
            is_short = isinstance(value, str) and len(value) <= _MAX_CATEGORY_CHARACTERS
            if len(seen) < _MAX_CATEGORIES and (is_short or isinstance(value, int)):
                kind = (*kind, value)
            if kind not in seen:
                seen.add(kind)
                is_new = True
        return is_new
