"""A cache per loop, inside one of transformers' own, so that `generate` needs to know nothing."""

import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicLayer


@dataclass(frozen=True)
class LoopCache:
    """One loop's slots of a cache: a loop attends only to the keys that it wrote itself."""

    cache: Cache
    first_slot: int

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        """Store a layer's new states, and return all that it has in this loop."""
        return self.cache.update(keys, values, self.first_slot + layer, *args, **kwargs)


def split_by_loop(cache: Cache, num_layers: int, depth: int) -> list[LoopCache]:
    """Return each loop's slots. A new cache has them only for one, and gets the rest here."""
    if len(cache.layers) == num_layers:
        cache.layers += [_duplicate(slot) for _ in range(depth - 1) for slot in cache.layers]
    return [LoopCache(cache, loop * num_layers) for loop in range(depth)]


def _duplicate(slot: Any) -> Any:
    # A dynamic slot never writes in place, and may hold an adapter's prefix, which has a gradient.
    return copy.copy(slot) if isinstance(slot, DynamicLayer) else copy.deepcopy(slot)
