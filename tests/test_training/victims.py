"""Runs that kill themselves with SIGKILL at a drawn moment. Nothing of ThinkRL is patched."""

import multiprocessing
import os
import random
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import thinkrl
from tests import tiny


class Restless:
    """A reward with a memory, which also draws from every global generator."""

    def __init__(self):
        self.mean = 0.0

    def __call__(self, completion):
        score = tiny.share_of_digits(completion)
        self.mean += (score - self.mean) / 10
        return score - self.mean + (random.random() + np.random.rand() + torch.rand(1).item()) / 50

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


@dataclass(frozen=True)
class Moment:
    """Once `step` is logged: after so many CPU seconds, or so many operations into a save."""

    step: int
    cpu_seconds: float | None = None
    operations: int | None = None


def train_and_die(config, moment):
    """Return the exit code of a run in a process of its own. Forking saves the imports."""
    # Autograd's threads for a GPU do not survive a fork.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
    victim = context.Process(target=_train, args=(config, moment))
    victim.start()
    victim.join(600)
    victim.terminate()
    return victim.exitcode


def _die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def _train(config, moment):
    folder = Path(config["train"]["output_dir"])
    metrics, operations = folder / "metrics.jsonl", []

    def is_time():
        return metrics.exists() and metrics.read_bytes().count(b"\n") >= moment.step

    def is_saving():
        return threading.current_thread().name == "thinkrl-checkpoint"

    def watch(event, arguments):
        if event not in ("open", "os.rename"):
            return
        path = str(arguments[0])
        if moment.operations is None:
            is_logging = path == str(metrics) and arguments[1] == "a"
            if is_logging and not signal.getitimer(signal.ITIMER_PROF)[0] and is_time():
                signal.setitimer(signal.ITIMER_PROF, moment.cpu_seconds)
        elif is_saving() and ".step-" in path and Path(path).exists() and is_time():
            operations.append(path)
            if len(operations) == moment.operations:
                _die()

    signal.signal(signal.SIGPROF, _die)
    sys.addaudithook(watch)
    thinkrl.train(config, resume=(folder / "config.yaml").exists(), progress=False)
