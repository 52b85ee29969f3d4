"""Device memory that is handed out in pages of one size, which sequences can share."""

import heapq
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(eq=False, slots=True)
class Page:
    """A page in use. Its `index` in the pool's tensors changes when the pool is rearranged."""

    index: int
    num_holders: int = 1


class PagePool:
    """Tensors `[capacity, ...]`, of which a page is one index in all.

    Args:
        templates: The tensors at a capacity of 0.
    """

    def __init__(self, templates: Sequence[Tensor]) -> None:
        self.tensors = list(templates)
        self.page_bytes = sum(math.prod(t.shape[1:]) * t.element_size() for t in templates)
        self._pages: list[Page | None] = []
        self._free: list[int] = []

    @property
    def capacity(self) -> int:
        """The pages that the tensors have room for."""
        return len(self._pages)

    @property
    def num_used(self) -> int:
        """The pages that have a holder."""
        return len(self._pages) - len(self._free)

    def allocate(self) -> Page:
        """Return the first free page, with whatever it held before."""
        page = Page(heapq.heappop(self._free))
        self._pages[page.index] = page
        return page

    def release(self, pages: Iterable[Page]) -> None:
        """Give up one hold on each page."""
        for page in pages:
            page.num_holders -= 1
            if not page.num_holders:
                self._pages[page.index] = None
                heapq.heappush(self._free, page.index)

    def index(self, pages: Iterable[Page]) -> Tensor:
        """Return where the pages are now, on the device."""
        return self._on_device([page.index for page in pages])

    def zero(self, pages: Sequence[Page]) -> None:
        """Clear pages. A mask hides what an earlier holder left, unless that is not finite."""
        if pages:
            index = self.index(pages)
            for tensor in self.tensors:
                tensor.index_fill_(0, index, 0)

    def copy(
        self, sources: Sequence[Page], targets: Sequence[Page], lengths: Sequence[int] = ()
    ) -> None:
        """Copy pages. With `lengths`, of tensors `[capacity, T, H, D]`, later tokens become 0."""
        if not sources:
            return
        source, target, beyond = self.index(sources), self.index(targets), None
        if lengths:
            tokens = torch.arange(self.tensors[0].shape[1], device=source.device)
            beyond = (tokens >= self._on_device(lengths)[:, None])[:, :, None, None]
        for tensor in self.tensors:
            copies = tensor.index_select(0, source)
            tensor.index_copy_(
                0, target, copies if beyond is None else copies.masked_fill_(beyond, 0)
            )

    def arrange(self, regions: Sequence[Collection[Page]]) -> None:
        """Move as few pages as it takes for these sets to lie one after another, from index 0."""
        origins: dict[Page, int] = {}
        stop = 0
        for region in regions:
            start, stop, members = stop, stop + len(region), set(region)
            spots = [index for index in range(start, stop) if self._pages[index] not in members]
            strays = [page for page in region if not start <= page.index < stop]
            for spot, page in zip(spots, strays, strict=True):
                for moved, index in ((self._pages[spot], page.index), (page, spot)):
                    self._pages[index] = moved
                    if moved is not None:
                        origins.setdefault(moved, moved.index)
                        moved.index = index
        if origins:
            source, target = self._on_device([*origins.values()]), self.index(origins)
            for tensor in self.tensors:
                tensor.index_copy_(0, target, tensor.index_select(0, source))
            self._find_free_pages()

    def resize(self, capacity: int) -> None:
        """Replace the tensors, one at a time, so that only one of them exists twice."""
        used = [page for page in self._pages if page is not None]
        if capacity < self.capacity:
            self.arrange([used])
        kept = max((page.index + 1 for page in used), default=0)
        for number in range(len(self.tensors)):
            resized = self.tensors[number].new_empty(capacity, *self.tensors[number].shape[1:])
            resized[:kept] = self.tensors[number][:kept]
            self.tensors[number] = resized
        self._pages = [*self._pages[:kept], *[None] * (capacity - kept)]
        self._find_free_pages()

    def _find_free_pages(self) -> None:
        self._free = [index for index, page in enumerate(self._pages) if page is None]

    def _on_device(self, numbers: Sequence[int]) -> Tensor:
        return torch.tensor(numbers, device=self.tensors[0].device)
