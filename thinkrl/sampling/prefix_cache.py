"""Prefix caching: keeping what finished sequences computed, for requests that go on from them."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Collection
from typing import NamedTuple

from thinkrl.sampling.cache import Counts, PagedCache, Prefix
from thinkrl.utils.sequences import common_prefix_length

Tokens = tuple[int, ...]


class Match(NamedTuple):
    """What is cached of a prompt.

    Attributes:
        prefix: Where to go on from, if anywhere.
        length: How many of its tokens serve. It is all of the prompt's only with a hidden state.
        num_seen: How many tokens an earlier sequence had in common with the prompt. A window or a
            recurrent state that has moved on can make that more than `length`.
    """

    prefix: Prefix | None
    length: int
    num_seen: int


NO_MATCH = Match(None, 0, 0)


class PrefixCache:
    """The prefixes that no row is decoding. The least recently used give way to new tokens."""

    def __init__(self, cache: PagedCache) -> None:
        self.cache = cache
        self._by_last_use: dict[Tokens, Prefix] = {}
        self._sorted: list[Tokens] = []
        self._forks_anywhere = not cache.state_pool and not any(cache.layout.windows)

    def add(self, tokens: Tokens, prefix: Prefix) -> None:
        """Take over the prefix of these tokens."""
        if tokens in self._by_last_use:
            self._evict(tokens)
        at = bisect_left(self._sorted, tokens)
        if (
            at
            and self._forks_anywhere
            and tokens[: len(shorter := self._sorted[at - 1])] == shorter
        ):
            self._evict(shorter)
        self.cache.trim(prefix, prefix.length)
        insort(self._sorted, tokens)
        self._by_last_use[tokens] = prefix

    def match(self, prompt: Tokens) -> Match:
        """Return the longest start of a prompt that need not be computed."""
        if (whole := self._by_last_use.get(prompt)) and whole.hidden is not None:
            return Match(self._use(prompt), len(prompt), len(prompt))
        start, num_seen = prompt[:-1], 0
        while start:
            # In sorted order, no sequence shares more with it than one of its two neighbours.
            at = bisect_right(self._sorted, start)
            before = self._sorted[at - 1] if at else ()
            after = self._sorted[at] if at < len(self._sorted) else ()
            lengths = [common_prefix_length(start, tokens) for tokens in (after, before)]
            num_seen = max(num_seen, *lengths)
            for tokens, length in zip((after, before), lengths, strict=True):
                is_best = length >= max(1, lengths[1])
                if is_best and self.cache.can_fork(self._by_last_use[tokens], length):
                    return Match(self._use(tokens), length, num_seen)
            start = start[: lengths[1]]
        return Match(None, 0, num_seen)

    def make_room(self, counts: Counts, keep: Collection[Prefix | None] = ()) -> bool:
        """Evict prefixes until so many more pages fit, and return whether they do."""
        while not self.cache.has_room(counts):
            evictable = (tokens for tokens, p in self._by_last_use.items() if p not in keep)
            if (oldest := next(evictable, None)) is None:
                return False
            self._evict(oldest)
        return True

    def keep_newest(self, count: int) -> None:
        """Evict all but so many prefixes."""
        while len(self._by_last_use) > count:
            self._evict(next(iter(self._by_last_use)))

    def _use(self, tokens: Tokens) -> Prefix:
        self._by_last_use[tokens] = prefix = self._by_last_use.pop(tokens)
        return prefix

    def _evict(self, tokens: Tokens) -> None:
        del self._sorted[bisect_left(self._sorted, tokens)]
        self.cache.release(self._by_last_use.pop(tokens))
