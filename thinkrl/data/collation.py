"""From traces to a batch's columns, which share the traces' arrays until they are read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor, nn

from thinkrl.data.deferred import Column, Derived, Unpadded
from thinkrl.data.records import Trace

_OPTIONAL_COLUMNS = {"step_ids": np.int64, "step_rewards": np.float32, "commit_steps": np.int64}


def collate(traces: Sequence[Trace]) -> dict[str, Column]:
    """Return the `[B, T, ...]` columns of traces, one to a row."""
    token_ids = [trace.array("token_ids") for trace in traces]
    width = max(map(len, token_ids), default=0)

    def column(rows: list[NDArray[Any]], dtype: DTypeLike, padding: int = 0) -> Column:
        if not rows:
            return torch.from_numpy(np.zeros((0, 0), dtype))
        numbers = np.arange(len(rows))
        return Unpadded(rows.__getitem__, numbers, width, torch.device("cpu"), dtype, padding)

    ones = np.ones(width, bool)
    columns = {
        "input_ids": column(token_ids, np.int64),
        "loss_mask": column([trace.array("loss_mask") for trace in traces], bool),
        "attention_mask": column([ones[: len(row)] for row in token_ids], bool),
    }
    if all(trace.has("sampler_logprobs") for trace in traces):
        logprobs = [trace.array("sampler_logprobs") for trace in traces]
        columns["sampler_logprobs"] = column(logprobs, np.float32)
    for name, dtype in _OPTIONAL_COLUMNS.items():
        if any(trace.has(name) for trace in traces):
            columns[name] = column([trace.array(name) for trace in traces], dtype)
    if "step_ids" in columns:
        columns["step_ends"] = Derived(_step_ends, [columns["step_ids"]])
    if given := [trace.routed_experts for trace in traces if trace.routed_experts is not None]:
        rows = [given[0][:0] if t.routed_experts is None else t.routed_experts for t in traces]
        columns["routed_experts"] = column(rows, np.result_type(*{row.dtype for row in rows}), -1)
    return columns


def _step_ends(ids: Tensor) -> Tensor:
    # The numbers rise along a row, and a step may have untrained tokens in its middle.
    later = nn.functional.pad(ids.masked_fill(ids == 0, 2**62), (0, 1), value=2**62)[:, 1:]
    return (ids > 0) & (ids < later.flip(1).cummin(1).values.flip(1))
