"""Packing sequences as a prefix tree, in which each distinct prefix appears once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from thinkrl.utils.sequences import common_prefix_length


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
        nodes = np.zeros((len(sequences), max(map(len, sequences))), dtype=np.int64)
        subtree_ends = np.zeros(sum(map(len, sequences)), dtype=np.int64)
        token_ids: list[int] = []
        positions: list[int] = []
        previous = 0
        for row, num_shared in _depth_first(sequences):
            length, first_new = len(sequences[row]), len(token_ids)
            token_ids += sequences[row][num_shared:]
            positions += range(num_shared, length)
            nodes[row, :num_shared] = nodes[previous, :num_shared]
            nodes[row, num_shared:length] = np.arange(first_new, len(token_ids))
            subtree_ends[nodes[row, :length]] = len(token_ids)
            previous = row
        arrays = (token_ids, positions, subtree_ends[: len(token_ids)], nodes)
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
    for index, num_shared in _depth_first([unit[0] for unit in units]):
        unit = units[index]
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


def _depth_first(sequences: Sequence[Sequence[int]]) -> Iterator[tuple[int, int]]:
    """Yield each row in sorted order, with the number of tokens it shares with the one before."""
    previous: Sequence[int] = ()
    for row in sorted(range(len(sequences)), key=lambda row: tuple(sequences[row])):
        yield row, common_prefix_length(previous, sequences[row])
        previous = sequences[row]
