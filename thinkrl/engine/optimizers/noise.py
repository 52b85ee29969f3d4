"""Random numbers for stochastic rounding, which depend only on what is being rounded."""

import torch
from torch import Tensor

from thinkrl.utils.seeding import derive_seed

NUM_LEVELS = 2**16


class RoundingNoise:
    """A shuffled table of all int16 values, read from an offset that an address decides.

    Each value is in it equally often, so every place of a draw is exactly uniform. A draw is a
    view: generating three numbers a weight would take a CPU longer than the whole update.

    Args:
        size: The most numbers in one draw.
        device: Where they are needed.
        seed: The run's seed.
    """

    def __init__(self, size: int, device: torch.device, seed: int) -> None:
        self._seed = seed
        self._period = size + -size % NUM_LEVELS
        generator = torch.Generator().manual_seed(derive_seed(seed, "rounding"))
        order = torch.randperm(self._period, generator=generator, dtype=torch.int32, device="cpu")
        table = (order % NUM_LEVELS - NUM_LEVELS // 2).to(torch.int16)
        self._table = table.repeat(2).to(device)

    def draw(self, count: int, *address: object) -> Tensor:
        """Return `[count]` int16 values, which must not be changed."""
        start = derive_seed(self._seed, "rounding", *address) % self._period
        return self._table[start : start + count]
