"""Packing sequences as a prefix tree, in which each distinct prefix appears once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class PrefixTree:
    """B sequences as N nodes, one token each, in depth-first order.

    In that order a node's descendants directly follow it, so node j is an ancestor of node i, or
    i itself, exactly when `j <= i < subtree_ends[j]`.

    Attributes:
        token_ids: `[N]`.
        positions: `[N]`, each node's position in its sequences.
        subtree_ends: `[N]`, one past each node's last descendant.
        nodes: `[B, T]`, the node of each sequence's token t; 0 beyond the sequence's end.
    """

    token_ids: Tensor
    positions: Tensor
    subtree_ends: Tensor
    nodes: Tensor

    @classmethod
    def build(cls, sequences: Sequence[Sequence[int]], device: torch.device) -> "PrefixTree":
        """Pack `sequences`."""
        rows = _as_arrays(sequences)
        nodes = np.zeros((len(rows), max(map(len, rows))), dtype=np.int64)
        token_ids, positions, subtree_ends = np.zeros((3, sum(map(len, rows))), dtype=np.int64)
        previous = end = 0
        for row, num_shared in _depth_first(rows):
            length, start = len(rows[row]), end
            end += length - num_shared
            token_ids[start:end] = rows[row][num_shared:]
            positions[start:end] = np.arange(num_shared, length)
            nodes[row, :num_shared] = nodes[previous, :num_shared]
            nodes[row, num_shared:length] = np.arange(start, end)
            subtree_ends[nodes[row, :num_shared]] = subtree_ends[start:end] = end
            previous = row
        arrays = (token_ids[:end], positions[:end], subtree_ends[:end], nodes)
        return cls(*(torch.as_tensor(array, dtype=torch.long, device=device) for array in arrays))


def split_as_trees(units: Sequence[Sequence[Sequence[int]]], max_tokens: int) -> list[list[int]]:
    """Group units so that each group's prefix tree has at most `max_tokens` nodes.

    A unit is a list of sequences that stay together, such as a preference pair. One that exceeds
    the budget starts a group of its own. Where a shared prompt takes over half of the budget, a
    group may hold a quarter of it beyond its first unit: otherwise that prompt would be computed
    again for each completion. Each group lists its units' indices, those of one prefix together.
    """
    groups: list[list[int]] = []
    size = limit = 0
    for index, num_shared in _depth_first(_as_arrays([unit[0] for unit in units])):
        unit = _as_arrays(units[index])
        alone = sum(len(unit[row]) - shared for row, shared in _depth_first(unit))
        is_mostly_shared = num_shared > max_tokens // 2
        if groups and size + alone - num_shared <= (limit if is_mostly_shared else max_tokens):
            groups[-1].append(index)
            size += alone - num_shared
        else:
            groups.append([index])
            size, limit = alone, max(max_tokens, alone + max_tokens // 4)
    return groups


def split_as_rectangles(
    units: Sequence[Sequence[Sequence[int]]], max_tokens: int
) -> list[list[int]]:
    """Like `split_as_trees`, for groups that are padded to their longest sequence."""
    widths = [max(map(len, unit)) for unit in units]
    groups: list[list[int]] = []
    num_rows = 0
    for index in sorted(range(len(units)), key=lambda index: -widths[index]):
        num_rows += len(units[index])
        if groups and num_rows * widths[groups[-1][0]] <= max_tokens:
            groups[-1].append(index)
        else:
            groups.append([index])
            num_rows = len(units[index])
    return groups


def _as_arrays(sequences: Sequence[Sequence[int]]) -> list[NDArray[Any]]:
    return [row if isinstance(row, np.ndarray) else np.array(row, np.int64) for row in sequences]


def _depth_first(rows: Sequence[NDArray[Any]]) -> Iterator[tuple[int, int]]:
    """Yield each row in sorted order, with the number of tokens it shares with the one before."""
    if len(rows) < 2:
        yield from ((row, 0) for row in range(len(rows)))
        return
    size = max(row.itemsize for row in rows)
    previous = rows[0][:0]
    for index in sorted(range(len(rows)), key=lambda index: _sort_key(rows[index], size)):
        row = rows[index]
        length = min(len(previous), len(row))
        differs = previous[:length] != row[:length]
        yield index, int(differs.argmax()) if differs.any() else length
        previous = row


def _sort_key(row: NDArray[Any], size: int) -> bytes:
    """With the sign bit flipped and the high byte first, bytes sort as the numbers do."""
    flipped: NDArray[Any] = row.astype(f"i{size}", copy=False) ^ -(1 << 8 * size - 1)
    return flipped.astype(f">i{size}").tobytes()
