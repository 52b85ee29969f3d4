"""The GPU that the `gpu` tests run on: CUDA, or the simulated card in a process of their own."""

import os
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from thinkrl.utils.accelerator import accelerator_of

GPU = os.environ.get("THINKRL_TEST_GPU", "cuda")
IS_SIMULATED = GPU == "simulated"

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)]
)
only_on_cuda = pytest.mark.skipif(IS_SIMULATED, reason="needs a real GPU")


@contextmanager
def counting_syncs():
    """Yields an object whose `count()` is how often the host has waited for the GPU so far."""
    if IS_SIMULATED:
        card = accelerator_of(torch.device(GPU))
        before = card.num_syncs
        yield SimpleNamespace(count=lambda: card.num_syncs - before)
        return
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield SimpleNamespace(
                count=lambda: sum("synchronizing" in str(w.message) for w in seen)
            )
        finally:
            torch.cuda.set_sync_debug_mode("default")
