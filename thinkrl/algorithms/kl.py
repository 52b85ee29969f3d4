"""Estimates of the KL divergence from the reference, taken from the sampled tokens."""

from typing import Literal

from torch import Tensor

KLEstimator = Literal["k1", "k2", "k3", "k3_times_ratio", "k3_with_k2_gradient"]


def kl_estimate(log_ratios: Tensor, estimator: KLEstimator, ratio: Tensor | float = 1.0) -> Tensor:
    """Estimate KL(policy, reference) at each token.

    With d the log-ratio, k1 is d, k2 is d^2 / 2 and k3 is exp(-d) - 1 + d. As a loss, k3 has the
    gradient of KL(reference, policy). The other direction is that of k2, of `k3_with_k2_gradient`
    and of `k3_times_ratio` (arXiv 2512.02556), which is also right off-policy.

    Args:
        log_ratios: d, `[B, T]`: the policy's log-probs minus the reference's, 0 where masked.
        estimator: Which estimate to take.
        ratio: The differentiable ratio of the policy to the sampling policy, for `k3_times_ratio`.
    """
    if estimator == "k1":
        return log_ratios
    k2 = log_ratios.square() / 2
    if estimator == "k2":
        return k2
    k3 = (-log_ratios).expm1() + log_ratios
    if estimator == "k3_with_k2_gradient":
        return k2 + (k3 - k2).detach()
    return k3 * ratio if estimator == "k3_times_ratio" else k3


def adapt_kl_coef(coef: float, kl: float, target: float, num_rows: float, horizon: int) -> float:
    """Nudge the coefficient so that the KL moves towards its target (arXiv 1909.08593).

    Args:
        coef: The coefficient so far.
        kl: The mean over rows of the KL summed over a row's tokens.
        target: The wanted value, in that unit.
        num_rows: The rows that `kl` was measured on.
        horizon: The rows over which the coefficient changes by at most about a fifth.
    """
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * (1 + error * min(num_rows / horizon, 1))
