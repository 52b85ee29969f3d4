"""Keeping the heap reusable while a model trains on a CPU."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, and the values that they grow to by themselves.
_USUAL = {-1: 64 << 20, -3: 32 << 20}
_KEEPING = {-1: -1, -3: 2**31 - 1}
# The sizes of oneDNN's cache of kernels and of torch's own before it. Both are 1024 by default.
_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_KERNELS = 64


def bound_kernel_caches() -> None:
    """Keep oneDNN's kernels for only the last few passes, unless the user has set a number.

    A kernel serves one shape, and nearly every pass has a new number of tokens. Those that are kept
    lie among the freed activations, and break up the space that the next pass needs. The sizes are
    read once, so this has no effect after the process's first call to oneDNN.
    """
    for variable in _KERNEL_CACHES:
        os.environ.setdefault(variable, str(_KERNELS))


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
        release_freed_memory()


def release_freed_memory() -> None:
    """Return what glibc has kept to the system, before work that cannot reuse it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
