"""Statistics of a set of numbers, taken where the numbers are.

A CUDA tensor goes to CuPy through DLPack, without a copy to the host. Anything else, and a CUDA
tensor where CuPy is unusable, goes to NumPy and SciPy. Both run the same code, in float64.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import scipy.special
import torch
from torch import Tensor

from thinkrl.utils.errors import first_line
from thinkrl.utils.logging import logger

__all__ = ["Statistics", "describe", "entropy"]


@dataclass(frozen=True)
class Statistics:
    """A summary of some numbers. What is undefined is NaN, which the logs write as null.

    Attributes:
        mean: The arithmetic mean.
        std: The standard deviation of the numbers themselves, with no correction for sampling.
        skewness: The third standardised moment. Undefined if all the numbers are equal.
        kurtosis: The fourth less 3, so 0 for a normal distribution. Undefined likewise.
        min: The least.
        p5: The 5th percentile. Percentiles interpolate linearly.
        p50: The median.
        p95: The 95th percentile.
        max: The greatest.
    """

    mean: float = math.nan
    std: float = math.nan
    skewness: float = math.nan
    kurtosis: float = math.nan
    min: float = math.nan
    p5: float = math.nan
    p50: float = math.nan
    p95: float = math.nan
    max: float = math.nan


def describe(values: Tensor | Sequence[float]) -> Statistics:
    """Summarise `values`, of any shape and dtype.

    If there are none, or one is not finite, everything is NaN: leaving it out would hide a fault.
    """
    array, (xp, _) = _as_array(values)
    moments = _moments(lambda: [array])
    if math.isnan(moments.mean):
        return moments
    p5, p50, p95 = xp.percentile(array, [5, 50, 95]).tolist()
    return replace(moments, p5=p5, p50=p50, p95=p95)


def describe_parts(parts: Sequence[Tensor]) -> Statistics:
    """Like `describe`, without percentiles, for values too many to join or to copy all at once."""
    return _moments(lambda: (_as_array(part)[0] for part in parts))


def _moments(arrays: Callable[[], Iterable[Any]]) -> Statistics:
    ranges = [(a.size, float(a.min()), float(a.max()), _sum(a)) for a in arrays() if a.size]
    if not ranges:
        return Statistics()
    sizes, lows, highs, sums = zip(*ranges, strict=True)
    if not all(map(math.isfinite, lows + highs)):
        return Statistics()
    count, least, most = sum(sizes), min(lows), max(highs)
    if least == most:
        # Their computed mean may be off by rounding, which would pass for a spread.
        return Statistics(least, 0.0, min=least, max=most)
    mean, powers = sum(sums) / count, np.zeros(3)
    for array in arrays():
        # In units of the range, fourth powers neither overflow nor vanish.
        deviations = (array - mean) / (most - least)
        squares = deviations * deviations
        powers += _sum(squares), _sum(squares * deviations), _sum(squares * squares)
    second, third, fourth = (powers / count).tolist()
    std, skewness, kurtosis = second**0.5 * (most - least), third / second**1.5, fourth / second**2
    return Statistics(mean, std, skewness, kurtosis - 3, min=least, max=most)


def _sum(array: Any) -> float:
    with np.errstate(invalid="ignore"):
        return float(array.sum())


def entropy(weights: Tensor | Sequence[float]) -> float:
    """Return the entropy, in nats, of the distribution that is proportional to `weights`.

    They may be counts or probabilities, of any shape. If they give no distribution, because one is
    negative or not finite or because none is positive, the result is NaN.
    """
    array, (_, special) = _as_array(weights)
    if array.size == 0 or array.min() < 0 or not 0 < (total := float(array.sum())) < math.inf:
        return math.nan
    return float(special.entr(array / total).sum())


class _Libraries(NamedTuple):
    arrays: Any
    special: Any


def _as_array(values: Tensor | Sequence[float]) -> tuple[Any, _Libraries]:
    if isinstance(values, Tensor):
        # Neither library has bfloat16, and DLPack refuses a tensor that requires a gradient.
        flat = values.detach().flatten().to(torch.float64).contiguous()
        if flat.is_cuda and (libraries := _load_cupy()):
            # CuPy computes on its own current GPU, which is the one that torch has selected.
            return libraries.arrays.from_dlpack(flat.cuda()), libraries
        return flat.cpu().numpy(), _Libraries(np, scipy.special)
    return np.asarray(values, dtype=np.float64).ravel(), _Libraries(np, scipy.special)


@cache
def _load_cupy() -> _Libraries | None:
    try:
        import cupy
        import cupyx.scipy.special

        # A build for another CUDA may import, and fail only when it compiles its first kernel.
        cupyx.scipy.special.entr(cupy.ones(1))
    except Exception as error:
        logger.debug(f"Statistics are taken on the CPU, as CuPy is unusable: {first_line(error)}")
        return None
    return _Libraries(cupy, cupyx.scipy.special)
