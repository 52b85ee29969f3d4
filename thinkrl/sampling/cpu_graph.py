"""Replaying a forward pass on a CPU, as a CUDA graph does on a GPU.

Each pass streams all the weights through the processor's caches, which evicts the interpreter's own
code and data. So a small model's Python takes a quarter of the time. A replay is a flat list of
kernel calls on tensors that stay in place.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from thinkrl.models.kernels import native

# Recording costs about what so many replays save, and the shapes change whenever a row ends.
_PASSES_BEFORE_RECORDING = 4
# A recording holds every activation. Where they are larger than this, Python matters little.
_MOST_BYTES = 2**26
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# These hand values or addresses to Python, and the dispatcher does not see them.
_READS = {"tolist", "numpy", "data_ptr", "untyped_storage", "__array__", "__dlpack__"}
_NOT_REPLAYABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.inplace_view,
}


class CpuGraph:
    """Runs a function of tensors, and replays it once their shapes have come a few times in a row.

    The function may only read tensors that stay in place until `forget` is called. One whose Python
    looks at a tensor's values, as routing to experts does, is always run as it is.
    """

    def __init__(self) -> None:
        self._shapes: Hashable = None
        self._num_passes, self._fits = 0, True
        self._replay: Callable[..., Tensor] | None = None
        self._is_on = True

    def forget(self) -> None:
        """Drop the recording, because a tensor that it reads has been replaced."""
        self._replay = None

    def run(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`. It must be the same function each time."""
        if (shapes := tuple(tensor.shape for tensor in inputs)) != self._shapes:
            self._shapes, self._replay = shapes, None
            self._num_passes, self._fits = 0, True
        if self._replay is not None:
            return self._replay(*inputs)
        self._num_passes += 1
        if not (self._is_on and self._fits and self._num_passes > _PASSES_BEFORE_RECORDING):
            return function(*inputs)
        places, recorder = [tensor.clone() for tensor in inputs], _Recorder()
        with native.recording(recorder.add_kernel), _ReadWatcher(recorder), recorder:
            output = function(*places)
        self._is_on, self._fits = recorder.is_replayable, recorder.is_recording
        if recorder.is_recording:
            self._replay = partial(recorder.replay, places, output)
        return output.clone()


def has_forward_hooks(model: nn.Module) -> bool:
    """Whether a pass calls any hook, which a replay would not."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return True
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


class _Recorder(TorchDispatchMode):
    """Notes each of torch's operations and each C kernel, while it runs them."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_replayable = True
        self._calls: list[Callable[[], object]] = []
        # The C kernels are given addresses, so whatever the pass made must stay alive.
        self._made: list[Tensor] = []
        self._num_bytes = 0

    @property
    def is_recording(self) -> bool:
        return self.is_replayable and self._num_bytes <= _MOST_BYTES

    def add_kernel(self, call: Callable[[], object]) -> None:
        self._calls.append(call)

    def replay(self, places: Sequence[Tensor], output: Tensor, *inputs: Tensor) -> Tensor:
        for place, tensor in zip(places, inputs, strict=True):
            place.copy_(tensor)
        for call in self._calls:
            call()
        return output.clone()

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if op is torch.ops.aten.lift_fresh.default:
            # A constant, which later operations may write to.
            op = torch.ops.aten.clone.default
        call = partial(op, *args, **(kwargs or {}))
        output = call()
        if not _can_replay(op, types):
            self.is_replayable = False
        if op.is_view or not self.is_recording:
            return output
        made = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        if op._schema.is_mutable:
            # Results that it does not write in place would be lost.
            self.is_replayable = all(result.alias_info for result in op._schema.returns)
            self._calls.append(call)
            return output
        self._made += made
        self._num_bytes += sum(tensor.nbytes for tensor in made)
        if op.overloadpacket.__name__ not in _ALLOCATIONS:
            self._calls.append(partial(_copy_results, call, made))
        return output


class _ReadWatcher(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in _READS:
            self._recorder.is_replayable = False
        return function(*args, **(kwargs or {}))


def _can_replay(op: OpOverload, types: Sequence[type]) -> bool:
    # In inference mode, `to` and `reshape` arrive undecomposed, and pass for views when they copy.
    if torch.is_inference_mode_enabled() or not set(types) <= {Tensor, nn.Parameter}:
        return False
    return op.namespace == "aten" and _NOT_REPLAYABLE.isdisjoint(op.tags)


def _copy_results(call: Callable[[], Any], places: Sequence[Tensor]) -> None:
    results = call()
    results = [results] if isinstance(results, Tensor) else tree_leaves(results)
    for place, result in zip(places, (r for r in results if isinstance(r, Tensor)), strict=True):
        place.copy_(result)
