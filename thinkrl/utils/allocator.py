"""Keeping freed memory in the process while a model trains on a CPU."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, and the values that they grow to by themselves.
_USUAL = {-1: 64 << 20, -3: 32 << 20}
_KEEPING = {-1: -1, -3: 2**31 - 1}


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Have glibc reuse large blocks, unless the user has tuned it.

    It would return them to the system after each pass, and the next pass would fault every page in
    again. That is a fifth of an update's time.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option, value in _KEEPING.items():
        libc.mallopt(option, value)
    try:
        yield
    finally:
        for option, value in _USUAL.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
