"""Telling a decoding pass which rows read which pages."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinkrl.sampling.cache import PagedCache, Prefix, next_power_of_two, round_up
from thinkrl.sampling.pages import Page

# Each page of a region gets as many queries as the most read one. So a system prompt's pages, a
# group's and a row's own are kept apart. These are the least numbers of readers.
_REGIONS = (17, 2, 1)
_LEAST_ROUNDED_PAGES = 64


class Region(NamedTuple):
    """Adjacent pages of a pool, which one call of the attention kernel reads where they lie.

    Attributes:
        before: `[index of the first page, 0]`. It is a shape, as those tell CUDA graphs apart.
        readers: `[P, G]`, the rows that read each page. It is padded with row 0.
        starts: `[P]`, the position of each page's first token.
    """

    before: Tensor
    readers: Tensor
    starts: Tensor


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
    def take(cls, tensors: Iterator[Tensor]) -> "PageTable":
        """Undo `tensors`."""
        reads, num_reads = next(tensors), next(tensors)
        regions = [Region(next(tensors), next(tensors), next(tensors)) for _ in _REGIONS]
        return cls(reads, num_reads, regions)


def arrange_pages(
    cache: PagedCache, index: int, rows: Sequence[Prefix], num_rows: int, *, in_round_sizes: bool
) -> PageTable:
    """Move the rows' pages to the front of pool `index`, and return their table.

    Rows beyond `rows` are idle. `in_round_sizes` pads everything, so that the shapes seldom change.
    """
    pool = cache.kv_pools[index]
    readers: dict[Page, list[tuple[int, int]]] = {}
    numbers: dict[Page, int] = {}
    for row, prefix in enumerate(rows):
        for column, (number, page) in enumerate(prefix.pages[index].items()):
            readers.setdefault(page, []).append((row, column))
            numbers[page] = number
    groups: dict[int, list[Page]] = {least: [] for least in _REGIONS}
    for page, own in readers.items():
        groups[next(least for least in _REGIONS if len(own) >= least)].append(page)
    pool.arrange([*groups.values()])

    def padded(size: int) -> int:
        return next_power_of_two(size) if in_round_sizes else size

    def on_device(array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=pool.tensors[0].device)

    num_reads = np.array([len(row.pages[index]) for row in rows] + [1] * (num_rows - len(rows)))
    reads = np.zeros((num_rows, padded(int(num_reads.max()))), np.int64)
    step = max(_LEAST_ROUNDED_PAGES, padded(len(readers)) // 8) if in_round_sizes else 1
    regions, num_earlier, end = [], 0, 0
    for pages in groups.values():
        # Rounded regions overlap. What a region computes for another's page is never read.
        first, end = end - end % step if pages else 0, end + len(pages)
        count = min(round_up(end, step), pool.capacity) - first if pages else 0
        width = padded(max((len(readers[page]) for page in pages), default=1))
        grid, starts = np.zeros((count, width), np.int64), np.zeros(count, np.int64)
        entries = [(p.index - first, i, *r) for p in pages for i, r in enumerate(readers[p])]
        at, rank, row_of, column_of = np.array(entries, np.int64).reshape(-1, 4).T
        grid[at, rank], reads[row_of, column_of] = row_of, num_earlier + at * width + rank
        starts[[p.index - first for p in pages]] = [numbers[p] * cache.page_size for p in pages]
        regions.append(Region(*map(on_device, (np.zeros((first, 0), np.int64), grid, starts))))
        num_earlier += grid.size
    reads = np.where(np.arange(reads.shape[1]) < num_reads[:, None], reads, reads[:, :1])
    return PageTable(on_device(reads), on_device(num_reads), regions)
