"""Columns that are padded only when they are read, and so mostly for one micro-batch at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor


@dataclass(eq=False)
class Deferred(ABC):
    """A `[B, T, ...]` column that is not there yet.

    Attributes:
        tensor: The column, once it has been read. From then on it is like any other.
    """

    tensor: Tensor | None = field(default=None, init=False)

    def read(self) -> Tensor:
        """Return the column."""
        if self.tensor is None:
            self.tensor = self._make()
        return self.tensor

    @abstractmethod
    def _make(self) -> Tensor: ...


Column = Tensor | Deferred


@dataclass(eq=False)
class Unpadded(Deferred):
    """A column that is stored row by row.

    Attributes:
        row_at: Gives a stored row, as an array or a tensor. There is at least row 0.
        rows: The numbers of the stored rows that the column has.
        width: T.
        device: Where the column is to be.
        dtype: What rows that are arrays are converted to.
        padding: What fills the rows up.
    """

    row_at: Callable[[int], Any]
    rows: NDArray[np.int64]
    width: int
    device: torch.device
    dtype: DTypeLike | None = None
    padding: int = 0

    @property
    def shape(self) -> torch.Size:
        """`[B, T]`."""
        return torch.Size((len(self.rows), self.width))

    def stored_rows(self) -> list[Any]:
        """Return the column's rows, without a copy."""
        return [self.row_at(row) for row in self.rows.tolist()]

    def _make(self) -> Tensor:
        # A new attention mask may have cut the rows short.
        rows = [r[: self.width] if r.shape[0] > self.width else r for r in self.stored_rows()]
        first = rows[0] if rows else self.row_at(0)
        shape = len(rows), self.width, *first.shape[1:]
        if isinstance(first, np.ndarray):
            array = np.full(shape, self.padding, self.dtype)
            for padded, row in zip(array, rows, strict=True):
                padded[: len(row)] = row
            # Unpinned memory is staged before the call returns, so the array may be freed.
            return torch.from_numpy(array).to(self.device, non_blocking=True)
        # One `cat` is one kernel, and needs no index from the host.
        filler = first.new_full(shape[1:], self.padding)
        pieces = [piece for row in rows for piece in (row, filler[row.shape[0] :])]
        return torch.cat(pieces or [filler[:0]]).view(shape).to(self.device)


@dataclass(eq=False)
class Derived(Deferred):
    """A column that is computed from others.

    Attributes:
        function: It treats each row by itself, and padding does not change its result.
        inputs: Its arguments, each `[B]` or `[B, T, ...]`.
    """

    function: Callable[..., Tensor]
    inputs: Sequence[Column]

    def _make(self) -> Tensor:
        return self.function(*map(read, self.inputs))


def read(column: Column) -> Tensor:
    """Return a column of either kind as a tensor."""
    return column.read() if isinstance(column, Deferred) else column


def current(column: Column) -> Column:
    """Return a column's tensor if it has been read, and otherwise the column."""
    return column.tensor if isinstance(column, Deferred) and column.tensor is not None else column


def map_columns(
    columns: Mapping[str, Column],
    on_tensor: Callable[[Tensor], Tensor],
    on_unpadded: Callable[[Unpadded], Unpadded],
) -> dict[str, Column]:
    """Change columns, and the inputs of derived ones, without reading any. Each changes once."""
    done: dict[int, Column] = {}
    return {name: _mapped(c, on_tensor, on_unpadded, done) for name, c in columns.items()}


def _mapped(
    column: Column,
    on_tensor: Callable[[Tensor], Tensor],
    on_unpadded: Callable[[Unpadded], Unpadded],
    done: dict[int, Column],
) -> Column:
    column = current(column)
    if id(column) not in done:
        if isinstance(column, Derived):
            inputs = [_mapped(c, on_tensor, on_unpadded, done) for c in column.inputs]
            done[id(column)] = Derived(column.function, inputs)
        elif isinstance(column, Unpadded):
            done[id(column)] = on_unpadded(column)
        else:
            done[id(column)] = on_tensor(read(column))
    return done[id(column)]
