"""Telling a decoding pass which rows read which pages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinkrl.sampling.cache import PagedCache, Prefix, next_power_of_two, round_up
from thinkrl.sampling.pages import Page

# Each page of a region gets as many queries as the most read one. So a system prompt's pages, a
# group's and a row's own are kept apart. These are the least numbers of readers.
_REGIONS = (65, 17, 2, 1)
_LEAST_ROUNDED_READS = 64
# Without graphs, a shared prefix of this many pages is worth a call that reads it in one piece.
_LEAST_PAGES_IN_A_RUN = 6


class Region(NamedTuple):
    """Adjacent pages of a pool, which one call of the attention kernel reads where they lie.

    Attributes:
        extent: Empty, of the shape `[index of the first page, pages in a block, 0]`. Those are
            not values, as CUDA graphs are told apart by shapes.
        readers: `[P, G]`, the rows that read each block. It is padded with row 0.
        starts: `[P]`, the position of each block's first token.
    """

    extent: Tensor
    readers: Tensor
    starts: Tensor

    def blocks(self, pages: Tensor) -> Tensor:
        """Return a view `[P, Hkv, tokens, D]` of a pool's tensor."""
        (first, span, _), count = self.extent.shape, len(self.readers)
        blocks = pages[first : first + count * span].view(count, -1, *pages.shape[2:])
        return blocks.transpose(1, 2)


class PageTable(NamedTuple):
    """How the rows read one pool. A read is an entry of the regions' `readers`, counted through.

    Attributes:
        reads: `[R, W]`, each row's reads, padded with its first.
        num_reads: `[R]`.
        regions: Some may be empty.
    """

    reads: Tensor
    num_reads: Tensor
    regions: Sequence[Region]

    def tensors(self) -> list[Tensor]:
        """Return it as the inputs of a graph."""
        return [self.reads, self.num_reads, *(part for region in self.regions for part in region)]

    @classmethod
    def take(cls, tensors: Iterator[Tensor], num_regions: int) -> "PageTable":
        """Undo `tensors`."""
        reads, num_reads = next(tensors), next(tensors)
        regions = [Region(next(tensors), next(tensors), next(tensors)) for _ in range(num_regions)]
        return cls(reads, num_reads, regions)


@dataclass(eq=False)
class _Block:
    """Pages that follow each other in all the rows that read them."""

    pages: list[Page]
    start: int
    readers: list[int]


def arrange_pages(
    cache: PagedCache, index: int, rows: Sequence[Prefix], num_rows: int, *, in_round_sizes: bool
) -> PageTable:
    """Move the rows' pages to the front of pool `index`, and return their table.

    Rows beyond `rows` are idle. `in_round_sizes` pads everything, so that the shapes seldom change.
    """
    pool, blocks = cache.kv_pools[index], dict[Page, _Block]()
    for row, prefix in enumerate(rows):
        for number, page in prefix.pages[index].items():
            if page not in blocks:
                blocks[page] = _Block([page], number * cache.page_size, [])
            blocks[page].readers.append(row)
    runs = [] if in_round_sizes else _take_runs(blocks, cache.page_size)
    groups: dict[int, list[_Block]] = {least: [] for least in _REGIONS}
    for block in blocks.values():
        groups[next(least for least in _REGIONS if len(block.readers) >= least)].append(block)
    in_order = [[page] for run in runs for page in run.pages]
    pool.arrange(in_order + [[block.pages[0] for block in group] for group in groups.values()])

    def padded(size: int) -> int:
        return next_power_of_two(size) if in_round_sizes else size

    def on_device(array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=pool.tensors[0].device)

    reads: list[list[int]] = [[] for _ in rows] + [[0]] * (num_rows - len(rows))
    regions, num_earlier, end = [], 0, 0
    for group in (*([run] for run in runs), *groups.values()):
        span = len(group[0].pages) if group else 1
        width = padded(max((len(block.readers) for block in group), default=1))
        step = (
            max(1, _LEAST_ROUNDED_READS // width, padded(len(group)) // 8) if in_round_sizes else 1
        )
        # Rounded regions overlap. What a region computes for another's page is never read.
        first, end = end - end % step if group else 0, end + span * len(group)
        count = (min(round_up(end, step), pool.capacity) - first) // span if group else 0
        readers, starts = [0] * (count * width), [0] * count
        for block in group:
            at = block.pages[0].index - first
            starts[at] = block.start
            for read, row in enumerate(block.readers, at * width):
                readers[read] = row
                reads[row].append(num_earlier + read)
        grid, extent = np.array(readers, np.int64), np.zeros((first, span, 0), np.int64)
        parts = extent, grid.reshape(count, width), np.array(starts, np.int64)
        regions.append(Region(*map(on_device, parts)))
        num_earlier += len(readers)
    width = padded(max(map(len, reads)))
    table = np.array([own + own[:1] * (width - len(own)) for own in reads])
    return PageTable(on_device(table), on_device(np.array([*map(len, reads)])), regions)


def _take_runs(blocks: dict[Page, _Block], page_size: int) -> list[_Block]:
    """Join the pages of each long shared prefix into one block, and remove them from `blocks`."""
    runs: list[_Block] = []
    for block in blocks.values():
        if len(block.readers) > 1:
            end = runs[-1].start + page_size * len(runs[-1].pages) if runs else None
            if end == block.start and runs[-1].readers == block.readers:
                runs[-1].pages += block.pages
            else:
                runs.append(_Block([*block.pages], block.start, block.readers))
    runs = [run for run in runs if len(run.pages) >= _LEAST_PAGES_IN_A_RUN]
    for page in (page for run in runs for page in run.pages):
        del blocks[page]
    # In the order that they are in already, so that few pages move.
    return sorted(runs, key=lambda run: run.pages[0].index)
