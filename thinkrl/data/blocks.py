"""Arithmetic on a whole batch, with only a block of its rows padded at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from thinkrl.data.batch import Batch
from thinkrl.data.deferred import Column, Unpadded

BLOCK_SIZE = 2**19
"""The most rows times width in a block, unless rows that stay together exceed that."""


def rows_by_value(ids: Tensor) -> list[list[int]]:
    """Return the rows of each distinct value of `[B]`, from the least value to the greatest."""
    rows = defaultdict(list)
    for row, value in enumerate(ids.tolist()):
        rows[value].append(row)
    return [rows[value] for value in sorted(rows)]


def blocks(batch: Batch, together: Tensor | None = None, scale: int = 1) -> Iterator[list[int]]:
    """Yield the rows of each block, in rising order. A block's rows are of similar length.

    Args:
        batch: The rows.
        together: `[B]`. Rows that share a value stay in one block.
        scale: A factor on `BLOCK_SIZE`.
    """
    lengths = batch.lengths.tolist()
    units = [[row] for row in range(len(lengths))] if together is None else rows_by_value(together)
    widths = [max(map(lengths.__getitem__, unit)) for unit in units]
    block: list[int] = []
    for index in sorted(range(len(units)), key=widths.__getitem__):
        if block and (len(block) + len(units[index])) * widths[index] > scale * BLOCK_SIZE:
            yield sorted(block)
            block = []
        block += units[index]
    if block:
        yield sorted(block)


def by_blocks(
    batch: Batch,
    compute: Callable[[Batch], Mapping[str, Tensor]],
    together: Tensor | None = None,
    scale: int = 1,
) -> dict[str, Column]:
    """Return the columns that `compute` makes of each block, without their padding.

    The other arguments are those of `blocks`.
    """
    if batch.num_rows == 0:
        return dict(compute(batch))
    order: list[int] = []
    per_row: dict[str, list[Tensor]] = defaultdict(list)
    per_token: dict[str, list[Tensor]] = defaultdict(list)
    for rows in blocks(batch, together, scale):
        block = batch.select(rows)
        order += rows
        for name, column in compute(block).items():
            if column.ndim == 1:
                per_row[name].append(column)
            else:
                per_token[name] += _without_padding(column, block.lengths.tolist())
    places, width = np.argsort(order), batch.shape[1]
    return {
        **{n: torch.cat(parts)[torch.from_numpy(places)] for n, parts in per_row.items()},
        **{n: Unpadded(r.__getitem__, places, width, batch.device) for n, r in per_token.items()},
    }


def count_by_row(batch: Batch, name: str) -> Tensor:
    """Return `[B]`: how many entries of a `[B, T]` column are not 0."""
    counts = by_blocks(batch, lambda block: {name: block[name].count_nonzero(1)})[name]
    return torch.as_tensor(counts)


def trained_entries(batch: Batch, name: str) -> list[Tensor]:
    """Return the entries of a `[B, T]` column under the loss mask, block by block."""
    parts = map(batch.select, blocks(batch))
    return [block[name].masked_select(block["loss_mask"]) for block in parts]


def with_scores(batch: Batch, score: Callable[[Batch], Mapping[str, Tensor]]) -> Batch:
    """Add the columns that a model gives. A group stays in one block, to share its prompt."""
    # The ranks wait for each other after each block, so these are large.
    return batch.with_columns(**by_blocks(batch, score, batch.get("group_ids"), scale=64))


def _without_padding(column: Tensor, lengths: list[int]) -> list[Tensor]:
    # A copy, as views would keep the padding alive.
    flat = torch.cat([row[:length] for row, length in zip(column, lengths, strict=True)])
    return list(flat.split_with_sizes(lengths))
