"""Updating bfloat16 weights so that small updates survive (arXiv 2010.06192).

A bfloat16 is the upper half of a float32, so both ways of rounding are integer arithmetic on the
lower half. Unlike Kahan's bfloat16 compensation, that half keeps 1e-6 beside a weight of 1.
"""

import torch
from torch import Tensor

_HALF_STEP, _UPPER_HALF = 2**15, -(2**16)


def with_compensation(weights: Tensor, compensation: Tensor) -> Tensor:
    """Return the float32 values `[N]` that `round_compensated` has split."""
    # Below a weight that other code has since set to zero lie the bits of a NaN.
    lower = compensation.masked_fill(weights == 0, 0)
    return (weights.float().view(torch.int32) + lower).view(torch.float32)


def round_compensated(values: Tensor, weights: Tensor, compensation: Tensor) -> None:
    """Write float32 `values` `[N]` as the nearest bfloat16 `weights`, and the error as int16."""
    bits = values.view(torch.int32)
    upper = (bits + _HALF_STEP).bitwise_and_(_UPPER_HALF)
    compensation.copy_(bits - upper)
    weights.copy_(upper.view(torch.float32))


def round_stochastically(values: Tensor, weights: Tensor, noise: Tensor) -> None:
    """Write float32 `values` `[N]` as bfloat16 `weights` without bias, given int16 `noise`."""
    upper = (values.view(torch.int32) + noise).add_(_HALF_STEP).bitwise_and_(_UPPER_HALF)
    weights.copy_(upper.view(torch.float32))
