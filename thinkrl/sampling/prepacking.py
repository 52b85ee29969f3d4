"""Multiplying a few rows at a time on a CPU, with weights that oneDNN has laid out beforehand.

A general matrix product rearranges the weights at every call. With few rows that is nearly half of
its time, and while sampling the weights do not change.
"""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from thinkrl.models.modes import forwards_replaced

_MOST_ROWS = 128
_TYPICAL_ROWS = 32
# Smaller weights stay in the processor's cache, where rearranging them costs less than the call.
_LEAST_WEIGHTS = 2**16


def prepacked_linears(model: nn.Module) -> AbstractContextManager[None]:
    """Speed up a model's float32 layers within a block that neither trains nor needs gradients.

    The block holds a second copy of their weights: less than the gradients of an update take.
    """
    layers = [m for m in model.modules() if type(m) is nn.Linear and _can_be_packed(m)]
    return forwards_replaced({layer: _Prepacked(layer) for layer in layers})


class _Prepacked:
    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        self._packed: Tensor | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        weight, bias = self._layer.weight, self._layer.bias
        if hidden.numel() > _MOST_ROWS * hidden.shape[-1] or torch.is_autocast_enabled("cpu"):
            return nn.functional.linear(hidden, weight, bias)
        if self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)
        output: Tensor = torch.ops.mkldnn._linear_pointwise(
            hidden, self._packed, bias, "none", [], ""
        )
        return output


def _can_be_packed(layer: nn.Linear) -> bool:
    weight = layer.weight
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and weight.numel() >= _LEAST_WEIGHTS
        and "forward" not in vars(layer)
        # The one kind of processor on which it has been measured.
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and torch.backends.mkldnn.is_available()
    )
