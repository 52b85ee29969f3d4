"""Seeing an episode as one sequence, although its turns may lie in several rows of a batch."""

from collections.abc import Callable
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from thinkrl.data.batch import Batch
from thinkrl.data.blocks import by_blocks, rows_by_value
from thinkrl.data.deferred import Column, Unpadded


class Episodes:
    """Lays the rows of each episode end to end, and takes them apart again.

    A baseline, a return or a mean over a sequence then counts an episode once. If every row is an
    episode, as most are, nothing is copied.

    Args:
        batch: Rows that share a value in `episode_ids` are one episode, in the order of its turns.

    Attributes:
        have_several_rows: Whether any episode does.
    """

    def __init__(self, batch: Batch) -> None:
        ids = batch.get("episode_ids")
        self._rows = [] if ids is None else rows_by_value(ids)
        self.have_several_rows = ids is not None and len(self._rows) < len(ids)
        if ids is None or not self.have_several_rows:
            return
        self._batch, self._lengths, self._joined = batch, batch.lengths.tolist(), Batch({})
        self._episodes, self._starts, width = [0] * len(ids), [0] * len(ids), 0
        for episode, rows in enumerate(self._rows):
            end = 0
            for row in rows:
                self._episodes[row], self._starts[row] = episode, end
                end += self._lengths[row]
            width = max(width, end)
        self._shape = len(self._rows), width
        self._episode_of_row = torch.tensor(self._episodes, device=ids.device)
        self._first_rows = torch.tensor([rows[0] for rows in self._rows], device=ids.device)

    def join(self, column: Tensor) -> Tensor:
        """Turn `[B, T, ...]` into `[episodes, T', ...]`, and `[B]` into `[episodes]`."""
        if not self.have_several_rows:
            return column
        if column.ndim == 1:
            return column[self._first_rows]
        in_rows, in_episodes = self._places
        joined = column.new_zeros(*self._shape, *column.shape[2:])
        return joined.index_put(in_episodes, column[in_rows])

    def split(self, column: Tensor) -> Tensor:
        """Undo `join`."""
        if not self.have_several_rows:
            return column
        if column.ndim == 1:
            return column[self._episode_of_row]
        in_rows, in_episodes = self._places
        column = column.expand(*self._shape, *column.shape[2:])
        rows = column.new_zeros(*self._batch.shape, *column.shape[2:])
        return rows.index_put(in_rows, column[in_episodes])

    def total(self, counts: Tensor) -> Tensor:
        """Add up the integers `[B]` of each episode.

        :meta private:
        """
        if not self.have_several_rows:
            return counts
        return counts.new_zeros(len(self._rows)).index_add(0, self._episode_of_row, counts)

    def join_batch(self, batch: Batch) -> Batch:
        """Join every column. The result is for arithmetic, and not for a model to score."""
        if not self.have_several_rows:
            return batch
        self._joined = Batch({name: self._join_column(batch, name) for name in batch})
        return self._joined

    def split_batch(self, joined: Batch, batch: Batch) -> Batch:
        """Return `batch` with the columns of `joined`, which was made from it."""
        if not self.have_several_rows:
            return joined
        own = {
            name: self._split_column(joined, name)
            for name, column in joined.columns.items()
            if name not in batch
            or (joined.differs_in(name, self._joined) and getattr(column, "ndim", 2) > 1)
        }
        return batch.with_columns(**own)

    @cached_property
    def _places(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """Each token's row and position in the batch, and in the joined batch."""
        rows, positions = self._batch["attention_mask"].nonzero(as_tuple=True)
        starts = rows.new_tensor(self._starts)
        return (rows, positions), (self._episode_of_row[rows], starts[rows] + positions)

    def _join_column(self, batch: Batch, name: str) -> Column:
        if isinstance(column := batch.columns[name], Tensor):
            return self.join(column)
        row_at, rows = _rows_of(batch, name), self._rows
        return Unpadded(
            lambda episode: torch.cat([row_at(row) for row in rows[episode]]),
            np.arange(len(rows)),
            self._shape[1],
            batch.device,
            padding=getattr(column, "padding", 0),
        )

    def _split_column(self, joined: Batch, name: str) -> Column:
        if isinstance(column := joined.columns[name], Tensor):
            return self.split(column)
        episode_at = _rows_of(joined, name)
        places = zip(self._episodes, self._starts, self._lengths, strict=True)
        rows = [episode_at(episode)[start : start + length] for episode, start, length in places]
        return Unpadded(rows.__getitem__, np.arange(len(rows)), self._batch.shape[1], joined.device)


def _rows_of(batch: Batch, name: str) -> Callable[[int], Tensor]:
    """Return what gives a column's rows without padding. Nothing is read before its first call."""

    @cache
    def rows() -> list[Tensor]:
        column = by_blocks(batch, lambda block: {name: block[name]})[name]
        return column.stored_rows() if isinstance(column, Unpadded) else []

    return lambda row: rows()[row]
