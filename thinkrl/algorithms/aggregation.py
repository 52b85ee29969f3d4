"""Reduction as data: every way to average a loss is a weight on each token."""

from typing import Literal

import torch
from torch import Tensor

from thinkrl.data.batch import Batch
from thinkrl.data.deferred import Column, Derived

Aggregation = Literal["token_mean", "sequence_mean", "sequence_sum", "constant"]


def loss_weights(
    loss_mask: Tensor, aggregation: Aggregation, *, constant_length: float | Tensor = 1.0
) -> Tensor:
    """Return w such that the loss of an update is the sum of w times the per-token losses.

    With L the trained tokens of a row and N the rows that have any, w is 1 / sum(L) for
    `token_mean`, 1 / (N L) for `sequence_mean`, 1 / N for `sequence_sum` and 1 / (N C) for
    `constant`.

    Args:
        loss_mask: `[B, T]`, for all the rows of the update.
        aggregation: Which average to take.
        constant_length: C, as a number or `[B, 1]`.

    Returns:
        `[B, T]` in float64, 0 outside the mask.
    """
    lengths = loss_mask.sum(1, keepdim=True)
    return loss_mask * token_weights(lengths, aggregation, constant_length)


def token_weights(
    lengths: Tensor, aggregation: Aggregation, constant_length: float | Tensor = 1.0
) -> Tensor:
    """Return the weight that `loss_weights` gives a token of each row, from the rows' L."""
    lengths = lengths.double()
    if aggregation == "token_mean":
        return torch.ones_like(lengths) / lengths.sum().clamp(min=1)
    divisors: dict[str, float | Tensor] = {
        "sequence_mean": lengths.clamp(min=1),
        "sequence_sum": 1.0,
        "constant": constant_length,
    }
    num_rows = (lengths > 0).sum().clamp(min=1).double()
    return torch.ones_like(lengths) / (num_rows * divisors[aggregation])


def on_trained_tokens(batch: Batch, values: Tensor) -> Column:
    """Return a deferred column: each row's value `[B]` under the loss mask, and 0 elsewhere."""
    return Derived(lambda mask, row: mask * row[:, None], [batch.columns["loss_mask"], values])


def weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    """Sum `values` times `weights`. A value with no weight is ignored even if it is not finite."""
    dtype = torch.promote_types(values.dtype, torch.float32)
    return (torch.where(weights != 0, values, 0) * weights.to(dtype)).sum()
