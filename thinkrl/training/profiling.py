"""`train.profile`: a trace of chosen steps, for Perfetto or chrome://tracing."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from thinkrl.engine.ranks import Ranks
from thinkrl.utils.errors import first_line
from thinkrl.utils.logging import logger


@contextmanager
def profiling(step: int, folder: Path, ranks: Ranks) -> Iterator[None]:
    """Record the block, in a file for each rank. A trace that cannot be written is a warning."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * torch.cuda.is_initialized()]
    with profile(activities=activities) as profiler:
        yield
    suffix = f"-rank-{ranks.index}" if ranks.count > 1 else ""
    path = folder / f"step-{step:06d}{suffix}.json"
    try:
        folder.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(path))
        # The profiler itself raises nothing if it cannot write.
        megabytes = path.stat().st_size / 1e6
    except (OSError, RuntimeError) as error:
        logger.warning(f"Could not write the trace {path}: {first_line(error)}")
    else:
        logger.info(f"Wrote a trace of step {step} to {path} ({megabytes:.0f} MB).")
