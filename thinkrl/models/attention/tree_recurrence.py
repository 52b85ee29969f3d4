"""Recurrent layers over a prefix tree: a branch starts from the state at which its parent ends."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
import torch
from torch import Tensor

from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.attention.recurrent import RecurrentLayer, States

_MIN_SHARED = 16
# A leaf is padded to the longest in its batch, unless it has less than this share of that length.
_MIN_FILL = 0.7


@dataclass(frozen=True, eq=False)
class _Segment:
    """Nodes on one path, which are one row in a call of the layer.

    Attributes:
        nodes: In order.
        parent: The segment whose final state it starts from.
        depth: How many segments come before it on its path.
        keeps_state: Whether its own final state is needed, so that it cannot be padded.
    """

    nodes: list[int]
    parent: "_Segment | None"
    depth: int
    keeps_state: bool


class TreeRecurrence:
    """A `Recurrence` in which each node follows its ancestors.

    A layer's projections run once over the whole pack. What lies between them, the convolution
    and the scan, runs on batches of unbranched segments, parents before children.

    Args:
        final_nodes: Nodes after which the states are wanted, for decoding.
        min_shared: A call has a fixed cost, so the branches of a shorter segment each scan it
            again. It is at least 2, as the kernels for a single token have no gradient.

    Attributes:
        final_states: For each layer that has run, its states after each of `final_nodes`.
    """

    def __init__(
        self, tree: PrefixTree, final_nodes: Sequence[int] = (), min_shared: int = _MIN_SHARED
    ) -> None:
        segments = list(_segments(tree, set(final_nodes), min_shared))
        ending_at = {segment.nodes[-1]: segment for segment in segments}
        self._final = [ending_at[node] for node in final_nodes]
        self._batches = list(_batches(segments))
        self._widths = [max(len(b[0].nodes), 1 if b[0].keeps_state else 2) for b in self._batches]
        nodes = np.concatenate(
            [
                segment.nodes + segment.nodes[-1:] * (width - len(segment.nodes))
                for batch, width in zip(self._batches, self._widths, strict=True)
                for segment in batch
            ]
        )
        # A node's first place is never padding, which repeats the node before it.
        places = np.unique(nodes, return_index=True)[1]
        self._nodes, self._places = (
            torch.as_tensor(indices, device=tree.positions.device) for indices in (nodes, places)
        )
        self.final_states: list[States] = []

    def __call__(self, layer: RecurrentLayer, hidden: Tensor) -> Tensor:
        children, last = dict(layer.module.named_children()), layer.output_projection
        projected = {n: self._batched(children[n](hidden)) for n in layer.input_projections}
        outputs: list[Tensor] = []
        states: dict[_Segment | None, States] = {None: {}}
        for batch, inputs in zip(self._batches, self._batched(hidden), strict=True):
            stand_ins = {name: _giving(parts[len(outputs)]) for name, parts in projected.items()}
            if last is not None:
                stand_ins[last] = lambda output: output
            before = _stacked([states[segment.parent] for segment in batch])
            output, after = layer.run(inputs, before, **stand_ins)
            outputs.append(output.flatten(0, 1))
            if batch[0].keeps_state:
                states.update(zip(batch, _by_row(after), strict=True))
        if self._final:
            self.final_states.append(_stacked([states[segment] for segment in self._final]))
        output = torch.cat(outputs).index_select(0, self._places)[None]
        return output if last is None else children[last](output)

    def _batched(self, values: Tensor) -> list[Tensor]:
        """Turn `[1, N, width]` into `[rows, T, width]` for each batch."""
        shapes = list(zip(map(len, self._batches), self._widths, strict=True))
        parts = values[0].index_select(0, self._nodes).split([rows * n for rows, n in shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]


def _segments(tree: PrefixTree, final_nodes: set[int], min_shared: int) -> Iterator[_Segment]:
    positions, ends = tree.positions.cpu().numpy(), tree.subtree_ends.cpu().numpy()
    # Neighbours with the same last descendant have no branch between them.
    cuts = {0, len(ends), *(np.flatnonzero(np.diff(ends)) + 1).tolist()}
    # By position on the current path: the last state that is kept, and the nodes since.
    starts: dict[int, tuple[_Segment | None, list[int]]] = {0: (None, [])}
    for start, stop in pairwise(sorted(cuts | {node + 1 for node in final_nodes})):
        parent, nodes = starts[positions[start]]
        nodes, is_leaf = [*nodes, *range(start, stop)], ends[start] == stop
        keeps_state = stop - 1 in final_nodes or (not is_leaf and len(nodes) >= min_shared)
        segment = _Segment(nodes, parent, parent.depth + 1 if parent else 0, keeps_state)
        if keeps_state or is_leaf:
            yield segment
        starts[positions[stop - 1] + 1] = (segment, []) if keeps_state else (parent, nodes)


def _batches(segments: list[_Segment]) -> Iterator[list[_Segment]]:
    """Yield the rows of each call, the longest first. All or none of them start from a state."""

    def shape(segment: _Segment) -> tuple[int, int]:
        return segment.depth, len(segment.nodes)

    inner = sorted((segment for segment in segments if segment.keeps_state), key=shape)
    yield from (list(alike) for _, alike in groupby(inner, key=shape))
    for is_root in (True, False):
        leaves = [s for s in segments if not s.keeps_state and (s.parent is None) == is_root]
        leaves.sort(key=lambda segment: -len(segment.nodes))
        while leaves:
            least = _MIN_FILL * len(leaves[0].nodes)
            count = sum(max(len(leaf.nodes), _MIN_SHARED) >= least for leaf in leaves)
            yield leaves[:count]
            del leaves[:count]


def _stacked(rows: list[States]) -> States:
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def _by_row(states: States) -> list[States]:
    rows = zip(*(state.unbind() for state in states.values()), strict=True)
    return [dict(zip(states, row, strict=True)) for row in rows]


def _giving(output: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda _: output
