"""The one form of plot that the scripts of results draw."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results.seeds import half_width


@contextmanager
def plotting(path: Path, xlabel: str, ylabel: str) -> Iterator[Axes]:
    """Yield axes to draw on, and save them with a legend."""
    figure = Figure(figsize=(5.5, 4), layout="constrained")
    axes = figure.subplots()
    yield axes
    axes.set(xlabel=xlabel, ylabel=ylabel)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=120)


def curve(axes: Axes, xs: Sequence[np.ndarray], ys: Sequence[np.ndarray], **style: Any) -> None:
    """Draw each point's means over the seeds, with the 95% interval of its y."""
    errors = [*map(half_width, ys)]
    axes.errorbar(np.mean(xs, 1), np.mean(ys, 1), errors, marker="o", capsize=2, **style)
