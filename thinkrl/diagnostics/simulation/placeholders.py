"""Running operators on sizes: a large tensor is a placeholder, which takes no memory and no time.

Small tensors keep real values, unlike under `FakeTensorMode`. So code that branches on lengths,
masks or rewards runs as it is.
"""

import mmap
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from thinkrl.diagnostics.simulation.arguments import map_values
from thinkrl.diagnostics.simulation.meter import Meter
from thinkrl.utils.tensors import tensors_in

aten = torch.ops.aten

# MAP_NORESERVE, without which Linux refuses a mapping that is larger than its memory.
_MAP_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (0x4000 if sys.platform == "linux" else 0)
_INDEX_TYPES = (torch.int64, torch.int32)
_MATMULS = (aten.mm.default, aten.addmm.default)
_UNINITIALISED = (aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty)


def placeholder(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a CPU tensor over pages that are never written, and so read as zeros."""
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    pages = mmap.mmap(-1, count * dtype.itemsize, _MAP_FLAGS)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    vars(storage)["is_placeholder"] = True
    return torch.empty(0, dtype=dtype).set_(storage, 0, shape, strides)


def is_placeholder(tensor: Tensor) -> bool:
    """Whether a CPU tensor is a placeholder, or a view of one."""
    return not tensor.is_mkldnn and "is_placeholder" in vars(tensor.untyped_storage())


@dataclass(frozen=True)
class _Result:
    """A tensor that an operator returns. `argument` numbers the one that it writes, if any."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    argument: int | None


class _Results(NamedTuple):
    """What an operator returns, and the most values in a new tensor that is not an index."""

    nested: Any
    largest: int


def _call(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return operator(*args, **kwargs)


class SizesOnly:
    """Runs an operator on CPU tensors, or skips it if it reads or would make a placeholder.

    Args:
        most_values: A new tensor with more elements than this is a placeholder.
    """

    def __init__(self, most_values: int) -> None:
        self.most_values = most_values
        self._known: dict[Hashable, _Results] = {}

    def run(
        self,
        operator: OpOverload,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        compute: Callable[..., Any] = _call,
    ) -> Any:
        """Return the operator's results: from `compute`, which takes the same, or from `skip`."""
        try:
            results = self._describe(operator, args, kwargs)
        except (RuntimeError, NotImplementedError):
            # Its shapes depend on values, or its arguments are wrong and it will say so.
            return compute(operator, args, kwargs)
        is_large = results.largest > self.most_values or operator.overloadpacket in _UNINITIALISED
        if not (is_large or any(map(is_placeholder, tensors_in((args, kwargs))))):
            return compute(operator, args, kwargs)
        outputs = self._make_all(results, args, kwargs)
        if operator in _MATMULS and not (is_placeholder(outputs) or is_placeholder(args[-2])):
            # The probes of a model follow a NaN through its layers, row by row.
            outputs.masked_fill_(args[-2].isnan().any(1, keepdim=True), torch.nan)
        return outputs

    def skip(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return results of the right shapes. Small ones hold ones, or zeros if integers."""
        return self._make_all(self._describe(operator, args, kwargs), args, kwargs)

    def _describe(
        self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Results:
        key = (operator, repr(map_values(_signature, (args, kwargs))))
        if key not in self._known:
            self._known[key] = _run_on_meta(operator, args, kwargs)
        return self._known[key]

    def _make_all(self, results: _Results, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = list(tensors_in((args, kwargs)))
        # A copy of a placeholder is one too, so that no weight comes to take memory.
        sizes = [tensor.numel() - 1 for tensor in inputs if is_placeholder(tensor)]
        most_values = max(1, min(self.most_values, max(sizes, default=self.most_values)))

        def make(result: Any) -> Any:
            if not isinstance(result, _Result):
                return result
            written = None if result.argument is None else inputs[result.argument]
            if written is not None and written.shape == result.shape:
                return written
            if result.shape.numel() > most_values:
                tensor = placeholder(result.shape, result.strides, result.dtype)
            else:
                tensor = torch.empty_strided(result.shape, result.strides, dtype=result.dtype)
                tensor.fill_(result.dtype.is_floating_point or result.dtype == torch.bool)
            return tensor if written is None else aten.set_(written, tensor)

        return map_values(make, results.nested)


def _run_on_meta(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Results:
    args, kwargs = map_values(_on_meta, (args, kwargs))
    if any(argument.name == "device" for argument in operator._schema.arguments):
        kwargs["device"] = torch.device("meta")
    inputs = list(tensors_in((args, kwargs)))
    # An empty `out` is as good as new.
    places, filled = {id(t): i for i, t in enumerate(inputs)}, {id(t) for t in inputs if t.numel()}
    outputs = operator(*args, **kwargs)

    def describe(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return _Result(value.shape, value.stride(), value.dtype, places.get(id(value)))

    new = [t for t in tensors_in(outputs) if id(t) not in filled and t.dtype not in _INDEX_TYPES]
    return _Results(map_values(describe, outputs), max(map(Tensor.numel, new), default=0))


def _signature(value: Any) -> Any:
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else value


def _on_meta(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


class HostOnSizes(TorchDispatchMode):
    """Runs this thread's CPU operators through `sizes`, and counts their results in `meter`."""

    def __init__(self, sizes: SizesOnly, meter: Meter) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sizes, self._meter = sizes, meter

    def __torch_dispatch__(
        self, operator: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator.is_view:
            return operator(*args, **kwargs)
        inputs = list(tensors_in((args, kwargs)))
        is_for_host = (kwargs.get("device") or torch.device("cpu")).type == "cpu"
        if is_for_host and all(tensor.is_cpu for tensor in inputs) and operator not in _UNCHANGED:
            outputs = self._sizes.run(operator, args, kwargs)
        else:
            outputs = operator(*args, **kwargs)
        for tensor in tensors_in(outputs):
            if tensor.is_cpu and not tensor.is_mkldnn and not any(tensor is t for t in inputs):
                self._meter.count(storage := tensor.untyped_storage(), storage.nbytes())
        return outputs


# They make views without saying so.
_UNCHANGED = {aten._unsafe_view.default, *(getattr(aten.set_, o) for o in aten.set_.overloads())}
