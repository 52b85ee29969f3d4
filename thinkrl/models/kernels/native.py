"""Building and calling the C kernels in `csrc`, which serve float32 on a CPU.

They are compiled for the processor at hand when first needed, which takes a second or two, and
are kept in the user's cache folder. Where that fails, torch's own operations do the same work.
"""

import ctypes
import hashlib
import math
import os
import re
import shlex
import subprocess  # nosec B404
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from platformdirs import user_cache_path
from torch import Tensor, nn

from thinkrl.utils.errors import first_line
from thinkrl.utils.logging import logger

_SOURCES = Path(__file__).parent / "csrc"
_FLAGS = ["-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-fPIC"]
_SCALARS = {"i64": ctypes.c_int64, "float": ctypes.c_float}
_PLAIN_TYPES = (Tensor, nn.Parameter)
_ALIGNMENT, _LEAST_FROM_MALLOC = 64, 2**17
_record = ContextVar[Callable[[Callable[[], None]], None] | None]("record", default=None)


def is_plain(*tensors: Tensor) -> bool:
    """Whether these are float32 in the host's memory, and not sharded, simulated or autocast."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or not tensor.is_cpu or tensor.dtype != torch.float32:
            return False
    return not torch.is_autocast_enabled("cpu")


def takes(*tensors: Tensor) -> bool:
    """Whether the kernels can be called on these."""
    return is_plain(*tensors) and library() is not None


def call(kernel: str, *arguments: Tensor | float | None) -> None:
    """Run a kernel. It checks no size, so the caller must. What it writes must be contiguous."""
    dense = [each.contiguous() if isinstance(each, Tensor) else each for each in arguments]
    # A recording must not take these addresses for ones that were handed to unknown code.
    with torch._C.DisableTorchFunction():
        values = [each.data_ptr() if isinstance(each, Tensor) else each for each in dense]
    run = partial(getattr(library(), kernel), *values)
    run()
    if record := _record.get():
        record(run)


@contextmanager
def recording(record: Callable[[Callable[[], None]], None]) -> Iterator[None]:
    """Give `record` each kernel call of the block, with the addresses that it had."""
    token = _record.set(record)
    try:
        yield
    finally:
        _record.reset(token)


def empty(*shape: int) -> Tensor:
    """Return a float32 tensor whose memory, once freed, suits the next one of its size.

    torch asks glibc for aligned blocks, and each such request needs a little more than it keeps. So
    every temporary as large as the stored activations would leave a lasting gap between them.
    """
    if (size := math.prod(shape)) < _LEAST_FROM_MALLOC or _record.get():
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    block = np.empty(size + _ALIGNMENT // 4, np.float32)
    return torch.from_numpy(block[-block.ctypes.data % _ALIGNMENT // 4 :][:size].reshape(shape))


@cache
def library() -> ctypes.CDLL | None:
    """Return the kernels, or None if they cannot be built here."""
    source = "".join(f'#include "{path.name}"\n' for path in sorted(_SOURCES.glob("*.c")))
    try:
        # The preprocessor's output holds the code, the compiler's version and the instruction sets.
        code = _compiler(*_FLAGS, f"-I{_SOURCES}", "-E", "-P", "-dD", "-xc", "-", text=source)
        key = hashlib.sha256(f"{_FLAGS}{code}".encode()).hexdigest()[:16]
        path = user_cache_path("thinkrl", ensure_exists=True) / f"kernels-{key}.so"
        try:
            kernels = ctypes.CDLL(str(path))
        except OSError:
            _build(source, path)
            kernels = ctypes.CDLL(str(path))
    # platformdirs raises a RuntimeError where there is no home, and shlex a ValueError.
    except (OSError, RuntimeError, ValueError, subprocess.CalledProcessError) as error:
        reason = first_line(OSError(getattr(error, "stderr", None) or error))
        logger.info(
            f"Sampling and training on this CPU are slower without the C kernels ({reason}). "
            "They need Linux, GCC (or CC set to it) and a cache folder that can be written."
        )
        return None
    for file in _SOURCES.glob("*.c"):
        for name, listed in re.findall(r"^void (\w+)\((.*?)\)", file.read_text(), re.M | re.S):
            kernel = getattr(kernels, name)
            kernel.restype = None
            kernel.argtypes = [
                ctypes.c_void_p if "*" in parameter else _SCALARS[parameter.split()[0]]
                for parameter in listed.split(",")
            ]
    return kernels


def _build(source: str, path: Path) -> None:
    """Ranks may build at the same time, so the file appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        code, linked = f"{folder}/kernels.o", f"{folder}/kernels.so"
        _compiler(*_FLAGS, f"-I{_SOURCES}", "-c", "-xc", "-", "-o", code, text=source)
        # OpenMP is left for torch's copy to provide. A second one would fight it for the cores.
        _compiler("-shared", code, "-o", linked, "-lm")
        os.replace(linked, path)


def _compiler(*arguments: str, text: str = "") -> str:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *arguments]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=True)  # nosec B603
    return done.stdout
