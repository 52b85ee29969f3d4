"""Addressed seeds for the global generators, which ThinkRL leaves alone but users' code may use."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from thinkrl.utils.seeding import derive_seed


@contextmanager
def seeded(*address: int | str) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's generators for the block, and put them back after it.

    What a reward draws then depends on the step alone, so a checkpoint needs no generator's state.
    """
    seed, states = derive_seed(*address), (random.getstate(), np.random.get_state())
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            random.seed(seed)
            # Python's generator is NumPy's too, and from one seed both would draw the same.
            np.random.seed(derive_seed(seed, "numpy") % 2**32)
            torch.default_generator.manual_seed(derive_seed(seed, "torch"))
            if gpus:
                torch.cuda.manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
