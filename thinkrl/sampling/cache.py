"""The KV cache and the recurrent states of all sequences, in pages and within a byte budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from thinkrl.models.attention.recurrent import States
from thinkrl.sampling.cache_layout import CacheLayout, LayerPlace
from thinkrl.sampling.pages import Page, PagePool

Counts = NDArray[np.int64]
"""A number of pages for each of `PagedCache.pools`."""


def round_up(count: int, multiple: int) -> int:
    """Return the least multiple that is no smaller than `count`."""
    return count + -count % multiple


def next_power_of_two(count: int) -> int:
    """Return the least one that is no smaller than `count`."""
    return 1 << max(0, count - 1).bit_length()


@dataclass(eq=False)
class Prefix:
    """What is cached of the first tokens of a sequence.

    Attributes:
        length: How many tokens that is.
        pages: For each pool of keys and values, the pages by number: token t is in page
            `t // page_size`. Only full ones are shared. Those that a window has left are gone.
        state: The recurrent layers' states after the last token.
        hidden: `[1, hidden]`, the last token's hidden state, if it came from a prefill.
        experts: Under router replay, `[tokens, layers, k]`, for the rows that go on from it.
    """

    length: int
    pages: list[dict[int, Page]]
    state: Page | None = None
    hidden: Tensor | None = None
    experts: NDArray[np.signedinteger] | None = None


class PagedCache:
    """Holds prefixes. Its pools grow with the tokens in them, and never beyond `max_bytes`.

    Whatever takes pages must `reserve` them first.

    Attributes:
        kv_pools: For each window, the keys and values, each `[pages, page_size, Hkv, D]`.
        state_pool: The recurrent layers' states, if there are any. A page is one sequence's.
        pools: All of those.
        num_resizes: How often tensors have been replaced.
    """

    def __init__(self, layout: CacheLayout, page_size: int, max_bytes: int) -> None:
        self.layout, self.page_size, self.max_bytes = layout, page_size, max_bytes
        self.kv_pools = [
            PagePool([tensor.new_empty(0, page_size, *tensor.shape[1:]) for tensor in tensors])
            for tensors in layout.keys_and_values
        ]
        states = [tensor for layer in layout.states for tensor in layer.values()]
        self.state_pool = PagePool(states) if states else None
        self.pools = [*self.kv_pools, *([self.state_pool] if self.state_pool else [])]
        self.num_resizes = 0

    def counts(self, kv_pages: int | Sequence[int] = 0, states: int = 0) -> Counts:
        """Return so many pages of each pool of keys and values, and so many states."""
        counts = np.full(len(self.pools), states, dtype=np.int64)
        counts[: len(self.kv_pools)] = kv_pages
        return counts

    def bytes_of(self, counts: Counts) -> int:
        """Return the memory of so many pages."""
        return sum(int(n) * pool.page_bytes for n, pool in zip(counts, self.pools, strict=True))

    def has_room(self, counts: Counts) -> bool:
        """Whether so many more pages are within the budget."""
        return self.bytes_of(self._used() + counts) <= self.max_bytes

    def reserve(self, counts: Counts) -> None:
        """Grow the pools for so many more pages, for which there must be room."""
        wanted = self._used() + counts
        sizes = np.array([pool.capacity for pool in self.pools], dtype=np.int64)
        if (wanted <= sizes).all():
            return
        # Sizes go up in large steps, as each change voids the CUDA graphs.
        sizes = np.maximum(sizes, [round_up(n, max(1, _quarter(n))) for n in wanted.tolist()])
        if self.bytes_of(sizes) > self.max_bytes:
            sizes = wanted * self.max_bytes // self.bytes_of(wanted)
        changes = zip(self.pools, sizes.tolist(), strict=True)
        for pool, size in sorted(changes, key=lambda change: change[1] > change[0].capacity):
            if size != pool.capacity:
                pool.resize(size)
        self.num_resizes += 1

    def num_pages(self, length: int) -> int:
        """Return the pages that so many tokens fill."""
        return -(-length // self.page_size)

    def first_visible(self, pool: int, position: int) -> int:
        """Return the first position that the token at `position` attends to."""
        window = self.layout.windows[pool]
        return 0 if window is None else max(0, position + 1 - window)

    def visible_pages(self, pool: int, start: int, stop: int) -> range:
        """Return the numbers of the pages that the tokens from `start` to `stop` attend to."""
        return range(self.first_visible(pool, start) // self.page_size, self.num_pages(stop))

    def can_fork(self, prefix: Prefix, length: int) -> bool:
        """Whether a prefix holds all that is needed to go on from its first `length` tokens."""
        if self.state_pool and length != prefix.length:
            return False
        return all(
            number in pages
            for pool, pages in enumerate(prefix.pages)
            for number in self.visible_pages(pool, length, length)[:1]
        )

    def empty(self) -> Prefix:
        """Return a prefix without tokens."""
        return Prefix(0, [{} for _ in self.kv_pools])

    def fork(self, sources: Sequence[tuple[Prefix, int]]) -> list[Prefix]:
        """Return the first so many tokens of each prefix. Each takes a page of every pool."""
        forks = [Prefix(length, []) for _, length in sources]
        for fork, (source, length) in zip(forks, sources, strict=True):
            fork.experts = None if source.experts is None else source.experts[:length]
        for index, pool in enumerate(self.kv_pools):
            originals, copies, lengths = [], [], []
            for fork, (source, length) in zip(forks, sources, strict=True):
                numbers = self.visible_pages(index, length, length)
                pages = {number: source.pages[index][number] for number in numbers}
                last, rest = divmod(length, self.page_size)
                for number, page in pages.items():
                    page.num_holders += number != last
                if last in pages:
                    originals.append(pages[last])
                    pages[last] = pool.allocate()
                    copies.append(pages[last])
                    lengths.append(rest)
                fork.pages.append(pages)
            pool.copy(originals, copies, lengths)
        if self.state_pool:
            for fork in forks:
                fork.state = self.state_pool.allocate()
            self.state_pool.copy(states_of([source for source, _ in sources]), states_of(forks))
        return forks

    def share(self, source: Prefix, target: Prefix, count: int) -> None:
        """Let `target` hold whichever of its first `count` pages `source` has. They are full."""
        for own, pages in zip(target.pages, source.pages, strict=True):
            for number in filter(pages.__contains__, range(count)):
                own[number] = pages[number]
                own[number].num_holders += 1

    def missing(self, targets: Sequence[tuple[Prefix, int]]) -> Counts:
        """Return the pages that `extend` would take."""
        kv_pages = [
            sum(len(self._missing(pool, *target)) for target in targets)
            for pool in range(len(self.kv_pools))
        ]
        return self.counts(kv_pages, sum(prefix.state is None for prefix, _ in targets))

    def extend(self, targets: Sequence[tuple[Prefix, int]], *, clear: bool = True) -> None:
        """Give each prefix the pages to reach a length.

        Decoding reads whole pages, so it needs them `clear`. A prefill reads only what it wrote.
        """
        for index, pool in enumerate(self.kv_pools):
            added: list[Page] = []
            for prefix, length in targets:
                new = {number: pool.allocate() for number in self._missing(index, prefix, length)}
                prefix.pages[index] |= new
                added += new.values()
            pool.zero(added if clear else [])
        for prefix, _ in targets:
            if self.state_pool and prefix.state is None:
                prefix.state = self.state_pool.allocate()

    def trim(self, prefix: Prefix, length: int) -> None:
        """Give up the pages that a window has left, and those beyond `length`."""
        for index, (pool, pages) in enumerate(zip(self.kv_pools, prefix.pages, strict=True)):
            kept = self.visible_pages(index, prefix.length, length)
            pool.release([pages.pop(number) for number in list(pages) if number not in kept])

    def release(self, prefix: Prefix) -> None:
        """Give up all of a prefix's pages."""
        for pool, pages in zip(self.kv_pools, prefix.pages, strict=True):
            pool.release(pages.values())
        if self.state_pool:
            self.state_pool.release(states_of([prefix]))

    def places(self, pool: int, prefix: Prefix, start: int, stop: int) -> NDArray[np.int64]:
        """Return where these positions are, among all the tokens of a pool's tensors."""
        first, offset = divmod(start, self.page_size)
        pages = [prefix.pages[pool][n].index for n in range(first, self.num_pages(stop))]
        places = np.array(pages, np.int64)[:, None] * self.page_size + np.arange(self.page_size)
        return places.ravel()[offset : offset + stop - start]

    def keys_and_values(self, layer: LayerPlace) -> list[Tensor]:
        """Return a layer's two tensors."""
        return self.kv_pools[layer.pool].tensors[layer.keys : layer.keys + 2]

    def store(self, layer: LayerPlace, places: Tensor, key: Tensor, value: Tensor) -> None:
        """Write a layer's keys and values `[1, Hkv, N, D]` to `places` `[N]`."""
        for pages, new in zip(self.keys_and_values(layer), (key, value), strict=True):
            pages.flatten(0, 1).index_copy_(0, places, new[0].transpose(0, 1))

    def states(self) -> Iterator[States]:
        """Yield each recurrent layer's states, `[pages, ...]`."""
        tensors = iter(self.state_pool.tensors if self.state_pool else ())
        return ({name: next(tensors) for name in layer} for layer in self.layout.states)

    def _missing(self, pool: int, prefix: Prefix, length: int) -> list[int]:
        numbers = self.visible_pages(pool, prefix.length, length)
        return [number for number in numbers if number not in prefix.pages[pool]]

    def _used(self) -> Counts:
        return np.array([pool.num_used for pool in self.pools], dtype=np.int64)


def states_of(prefixes: Sequence[Prefix]) -> list[Page]:
    """Return the pages of the prefixes' recurrent states, if the model has any."""
    return [prefix.state for prefix in prefixes if prefix.state is not None]


def _quarter(count: int) -> int:
    return next_power_of_two(count) // 4
