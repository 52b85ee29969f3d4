"""Unbiased pass@k, and bootstrap intervals."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
NUM_RESAMPLES = 9999


class Estimate(NamedTuple):
    """A mean and its 95% interval. One value alone has no interval."""

    mean: float
    low: float | None
    high: float | None


def pass_at_k(num_samples: int, num_correct: int, k: int) -> float:
    """Return the chance that k of the samples hold a correct one: 1 - C(n - c, k) / C(n, k)."""
    return 1 - math.comb(num_samples - num_correct, k) / math.comb(num_samples, k)


def bootstrap_interval(values: Sequence[float]) -> Estimate:
    """Return the mean and its 95% percentile interval. The same values give the same interval.

    Args:
        values: One for each problem, as the samples of one problem are not independent. For a
            paired comparison, each problem's difference.
    """
    mean = statistics.fmean(values)
    if len(values) == 1:
        return Estimate(mean, None, None)
    low, high = stats.bootstrap(
        (np.asarray(values, dtype=float),),
        np.mean,
        n_resamples=NUM_RESAMPLES,
        batch=256,
        confidence_level=CONFIDENCE,
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return Estimate(mean, float(low), float(high))
