"""Linear layers for the few rows of a decoding pass on a CPU.

A general matmul rearranges the weights at every call, and with few rows that is nearly half of its
time. The C kernel needs no such step. Without it, oneDNN lays the weights out once beforehand.
"""

import math
from contextlib import AbstractContextManager
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn

from thinkrl.models.kernels import native
from thinkrl.models.kernels.cpu_linear import large_linears, linear
from thinkrl.models.patching import forwards_replaced

# A multiple of 32, to which the kernel rounds up the rows in its scratch space.
_MOST_ROWS = 128
_TYPICAL_ROWS = 32
_MOST_PACKED_BYTES = 2**31


def decoding_linears(model: nn.Module) -> AbstractContextManager[None]:
    """Speed up a model's float32 layers within a block that neither trains nor needs gradients."""
    layers = large_linears(model)
    if layers and native.library():
        scratch = native.empty(_MOST_ROWS, max(layer.weight.shape[1] for layer in layers))
        return forwards_replaced({layer: partial(_native, layer, scratch) for layer in layers})
    # Packing makes a second copy, and has been measured only on x86.
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    limit = _MOST_PACKED_BYTES if is_x86 and torch.backends.mkldnn.is_available() else 0
    totals = accumulate(layer.weight.nbytes for layer in layers)
    fitting = [layer for layer, total in zip(layers, totals, strict=True) if total <= limit]
    return forwards_replaced({layer: _Prepacked(layer) for layer in fitting})


def _native(layer: nn.Linear, scratch: Tensor, hidden: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    (*leading, inputs), (outputs, width) = hidden.shape, weight.shape
    rows = math.prod(leading)
    fits = 0 < rows <= _MOST_ROWS and inputs == width and weight.is_contiguous()
    if not (fits and native.is_plain(hidden, weight)):
        return linear(hidden, weight, bias)
    output = hidden.new_empty((*leading, outputs))
    native.call("decode_linear", hidden, weight, output, scratch, rows, inputs, outputs)
    return output if bias is None else output.add_(bias)


class _Prepacked:
    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        self._packed: Tensor | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        weight, bias = self._layer.weight, self._layer.bias
        width = weight.shape[1]
        fits = hidden.shape[-1] == width and hidden.numel() <= _MOST_ROWS * width
        if not fits or torch.is_autocast_enabled("cpu"):
            return linear(hidden, weight, bias)
        if self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)
        output: Tensor = torch.ops.mkldnn._linear_pointwise(
            hidden, self._packed, bias, "none", [], ""
        )
        return output
