"""Measuring where a step's time goes."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.profiler import record_function


class Stopwatch:
    """Adds up the seconds that are spent in blocks, by name."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        """Time a block, which is also a phase in a profiler's trace."""
        started = time.perf_counter()
        with labelled(name.removeprefix("time/")):
            yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - started


def labelled(phase: str) -> AbstractContextManager[Any]:
    """Mark a block in a profiler's trace, if one is being recorded."""
    return record_function(f"thinkrl/{phase}")
