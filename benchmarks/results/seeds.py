"""What the scripts of results share: running each seed once, and intervals over the seeds."""

import argparse
import json
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy import stats

Figures = dict[str, float]


def parser_for(description: str | None, name: str) -> argparse.ArgumentParser:
    """Return a command line with the flags that `over_seeds` reads."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/results", name))
    return parser


def over_seeds(
    measure: Callable[[int, Path], Figures], flags: argparse.Namespace
) -> dict[str, np.ndarray]:
    """Return and print each figure's values. A seed that has finished before is only read."""
    found = []
    for seed in flags.seeds:
        folder, path = flags.out / f"seed-{seed}", flags.out / f"seed-{seed}.json"
        if path.exists():
            print(f"Seed {seed} is read from {path}. Delete that to run it again.")
        else:
            shutil.rmtree(folder, ignore_errors=True)
            start = cpu_minutes()
            figures = measure(seed, folder) | {"minutes": cpu_minutes() - start}
            path.write_text(json.dumps(figures, indent=2))
        found.append(json.loads(path.read_text()))
    values = {name: np.array([figures[name] for figures in found]) for name in found[0]}
    for name, own in values.items():
        print(f"{name:50}{interval(own)}   {np.round(own, 3).tolist()}")
    return values


def cpu_minutes() -> float:
    """Return the processor time of this process and of its finished children."""
    return sum(os.times()[:4]) / 60


def half_width(values: Sequence[float]) -> float:
    """Return half of the 95% t interval of a mean, or NaN for a single value."""
    return stats.sem(values) * stats.t.ppf(0.975, len(values) - 1) if len(values) > 1 else np.nan


def interval(values: Sequence[float]) -> str:
    """Return a mean with its 95% interval."""
    return f"{np.mean(values):.3f} ± {half_width(values):.3f}"
