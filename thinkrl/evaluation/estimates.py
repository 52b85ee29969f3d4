"""Unbiased pass@k, and bootstrap intervals."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from thinkrl.utils.errors import InputError

CONFIDENCE = 0.95
NUM_RESAMPLES = 9999
_ENOUGH_TO_RESAMPLE = 30
_SHARES = ("pass@", "majority_vote", "prm_", "truncated", "out_of_turns", "unanswered", "unscored")


class Estimate(NamedTuple):
    """A mean and its 95% interval.

    Attributes:
        mean: The mean of the values.
        low: The interval's lower end. None for one value alone, which has no interval.
        high: Its upper end, or None likewise.
    """

    mean: float
    low: float | None
    high: float | None


def pass_at_k(num_samples: int, num_correct: int, k: int) -> float:
    """Return the chance that k of the samples hold a correct one: 1 - C(n - c, k) / C(n, k).

    This is the unbiased estimator of Chen et al. (arXiv 2107.03374), for one problem.

    Args:
        num_samples: n, the completions that were sampled.
        num_correct: c, the correct ones among them.
        k: From 1 to n.

    Raises:
        InputError: A count is out of its range.
    """
    if not 1 <= k <= num_samples:
        raise InputError(f"k is {k}. Choose one from 1 to num_samples, which is {num_samples}.")
    if not 0 <= num_correct <= num_samples:
        raise InputError(f"num_correct is {num_correct}. It must be from 0 to {num_samples}.")
    return 1 - math.comb(num_samples - num_correct, k) / math.comb(num_samples, k)


def bootstrap_interval(values: Sequence[float]) -> Estimate:
    """Return the mean and its 95% percentile interval. The same values give the same interval.

    Args:
        values: One for each problem, as the samples of one problem are not independent. For a
            paired comparison, each problem's difference.

    Raises:
        InputError: There are no values.
    """
    if len(values) == 0:
        raise InputError("There are no values to take an interval of. Give one for each problem.")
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


def is_share(figure: str) -> bool:
    """Return whether the figure of this name lies between 0 and 1."""
    return figure.startswith(_SHARES) or "accuracy" in figure


def mean_interval(
    values: Sequence[float], lowest: float = -math.inf, highest: float = math.inf
) -> Estimate:
    """Return `bootstrap_interval`, widened where it is too narrow, and within the values' bounds.

    A resampled mean never leaves the range of the values, so of few it also spans Student's t
    interval. Values that are all the same show no spread. But of n problems, none differs from the
    rest with a chance of 2.5% even if a share 1 - 0.025^(1/n) of all does (Clopper and Pearson).
    """
    mean, low, high = estimate = bootstrap_interval(values)
    if low is None or high is None:
        return estimate
    if min(values) == max(values) and math.isfinite(highest - lowest):
        unseen = 1 - ((1 - CONFIDENCE) / 2) ** (1 / len(values))
        return Estimate(mean, mean - unseen * (mean - lowest), mean + unseen * (highest - mean))
    if len(values) >= _ENOUGH_TO_RESAMPLE:
        return estimate
    error = statistics.stdev(values) / math.sqrt(len(values))
    half = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1)) * error
    return Estimate(mean, max(lowest, min(low, mean - half)), min(highest, max(high, mean + half)))
