"""Counting the bytes of live tensors."""

import math
import weakref

from torch import OutOfMemoryError, UntypedStorage


class Meter:
    """Follows storages until they are freed.

    Args:
        granularity: An allocator hands out multiples of this many bytes.

    Attributes:
        live: The bytes now.
        peak: The most since `reset_peak`.
        limit: Beyond this many, an allocation raises torch's `OutOfMemoryError`.
    """

    def __init__(self, granularity: int = 1) -> None:
        self._granularity = granularity
        self._sizes: dict[int, int] = {}
        self.live = self.peak = 0
        self.limit = math.inf

    def count(self, storage: UntypedStorage, num_bytes: int) -> None:
        """Note the size of a new storage, or the new size of a known one."""
        if (key := id(storage)) not in self._sizes:
            weakref.finalize(storage, self._forget, key).atexit = False
        size = num_bytes + -num_bytes % self._granularity
        self.live += size - self._sizes.get(key, 0)
        self._sizes[key], self.peak = size, max(self.peak, self.live)
        if self.live > self.limit:
            raise OutOfMemoryError(f"The simulated device ran out of memory, at {self.live} bytes.")

    def reset_peak(self) -> None:
        """Start measuring the peak anew."""
        self.peak = self.live

    def _forget(self, key: int) -> None:
        self.live -= self._sizes.pop(key)
