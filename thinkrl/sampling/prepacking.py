"""Multiplying a few rows at a time on a CPU, with weights that oneDNN has laid out beforehand.

A general matmul rearranges the weights at every call. With few rows that is nearly half of
its time, and while sampling the weights do not change.
"""

from contextlib import AbstractContextManager
from itertools import accumulate

import torch
from torch import Tensor, nn

from thinkrl.models.kernels.onednn_linear import large_linears, linear
from thinkrl.models.patching import forwards_replaced

_MOST_ROWS = 128
_TYPICAL_ROWS = 32
_MOST_BYTES = 2**31


def prepacked_linears(model: nn.Module) -> AbstractContextManager[None]:
    """Speed up a model's float32 layers within a block that neither trains nor needs gradients.

    The block holds a second copy of their weights, so only the first 2 GB of them are packed.
    """
    # The one kind of processor on which it has been measured.
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    layers = large_linears(model) if is_x86 else []
    totals = accumulate(layer.weight.nbytes for layer in layers)
    fitting = [layer for layer, total in zip(layers, totals, strict=True) if total <= _MOST_BYTES]
    return forwards_replaced({layer: _Prepacked(layer) for layer in fitting})


class _Prepacked:
    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        self._packed: Tensor | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        weight, bias = self._layer.weight, self._layer.bias
        if hidden.numel() > _MOST_ROWS * hidden.shape[-1] or torch.is_autocast_enabled("cpu"):
            return linear(hidden, weight, bias)
        if self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)
        output: Tensor = torch.ops.mkldnn._linear_pointwise(
            hidden, self._packed, bias, "none", [], ""
        )
        return output
