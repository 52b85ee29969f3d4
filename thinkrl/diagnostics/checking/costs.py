"""What the whole run will take: time, memory and disk."""

import os
import resource
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from thinkrl.algorithms.base import Algorithm
from thinkrl.config.run_layout import CONFIG, METRICS, MODEL
from thinkrl.diagnostics.checking.result import Item, verdict
from thinkrl.diagnostics.disk import run_folder_bytes
from thinkrl.training.progress import format_duration
from thinkrl.training.schema import Config
from thinkrl.utils.accelerator import accelerator_of

_TIGHT = 0.9


def estimate_time(config: Config, step: float, evaluation: float) -> Item:
    """Add up the seconds of the steps and of the evaluations."""
    train = config.train
    num_evaluations = 1 + -(-train.steps // (train.eval_every or train.steps))
    total = train.steps * step + num_evaluations * evaluation
    text = f"About {format_duration(total)} in all: {train.steps:,} steps of {step:.1f} s"
    if evaluation:
        text += f", and {num_evaluations} evaluations of {evaluation:.1f} s"
    return Item("time", "ok", f"{text}.")


class PeakMemory:
    """The most memory that is in use: on a GPU from now on, and on a CPU since the start."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._card = device, accelerator_of(device)
        self._earlier = 0
        self._reset()

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """On a GPU, leave out a block that does what no run would."""
        self._earlier = self._peak()
        yield
        self._reset()

    def item(self) -> Item:
        """Compare the peak with all that there is."""
        if self._card:
            total = self._card.total_memory()
        else:
            total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        text = f"The peak was {_size(self._peak())} of {_size(total)} on {self._device}."
        advice = "Longer rows may not fit. Lower train.max_tokens_per_microbatch."
        return verdict("memory", text, self._peak() <= _TIGHT * total, "warning", advice)

    def _peak(self) -> int:
        if self._card:
            return max(self._earlier, self._card.peak_memory())
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def _reset(self) -> None:
        if self._card:
            self._card.reset_peak_memory()


def check_output(config: Config, algorithm: Algorithm[Any]) -> Item:
    """Look, without writing, at whether the run folder can take the run."""
    folder = config.train.output_dir.expanduser().absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        return Item("output", "fault", f"Cannot write in {existing}. Change train.output_dir.")
    needed, free = run_folder_bytes(config, algorithm), shutil.disk_usage(existing).free
    text = f"{folder} will take up to {_size(needed)}, logs aside, and {_size(free)} is free."
    if any((folder / name).exists() for name in (CONFIG, METRICS, MODEL)):
        advice = "It holds a run already: train with --resume, or change train.output_dir."
        return Item("output", "warning", f"{text}\n{advice}")
    advice = "Free some space, lower train.keep_checkpoints, or change train.output_dir."
    return verdict("output", text, needed <= free, "fault", advice)


def _size(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:,.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.1f} MB"
