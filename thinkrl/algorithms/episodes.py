"""Seeing an episode as one sequence, although its turns may lie in several rows of a batch."""

from torch import Tensor

from thinkrl.data.batch import Batch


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
        self.have_several_rows = ids is not None and len(ids.unique()) < len(ids)
        if ids is None or not self.have_several_rows:
            return
        self._real = batch["attention_mask"].bool()
        self._episode_of_row = ids.unique(return_inverse=True)[1]
        is_earlier = (ids[:, None] == ids).tril(-1)
        first_rows = (~is_earlier.any(1)).nonzero()[:, 0]
        self._first_rows = first_rows[ids[first_rows].argsort()]
        starts = (is_earlier * self._real.sum(1)).sum(1)
        rows, positions = self._real.nonzero(as_tuple=True)
        self._places = self._episode_of_row[rows], starts[rows] + positions
        self._shape = len(self._first_rows), int(self._places[1].max()) + 1

    def join(self, column: Tensor) -> Tensor:
        """Turn `[B, T, ...]` into `[episodes, T', ...]`, and `[B]` into `[episodes]`."""
        if not self.have_several_rows:
            return column
        if column.ndim == 1:
            return column[self._first_rows]
        joined = column.new_zeros(*self._shape, *column.shape[2:])
        return joined.index_put(self._places, column[self._real])

    def split(self, column: Tensor) -> Tensor:
        """Undo `join`."""
        if not self.have_several_rows:
            return column
        if column.ndim == 1:
            return column[self._episode_of_row]
        column = column.expand(*self._shape, *column.shape[2:])
        rows = column.new_zeros(*self._real.shape, *column.shape[2:])
        return rows.index_put((self._real,), column[self._places])

    def join_batch(self, batch: Batch) -> Batch:
        """Join every column. The result is for arithmetic, and not for a model to score."""
        if not self.have_several_rows:
            return batch
        return Batch({name: self.join(column) for name, column in batch.items()})

    def split_batch(self, joined: Batch, batch: Batch) -> Batch:
        """Return `batch` with the columns of `joined`, which was made from it."""
        if not self.have_several_rows:
            return joined
        own = {n: self.split(c) for n, c in joined.items() if c.ndim > 1 or n not in batch}
        return batch.with_columns(**own)
