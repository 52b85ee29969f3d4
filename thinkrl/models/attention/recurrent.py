"""Running a model's own recurrent layers (DeltaNet, Mamba2, convolutions) from a given state.

The layer's code is transformers', so it takes the GPU kernels that are installed for it.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

States = dict[tuple[str, int, int], Tensor]
"""A layer's convolution and recurrent states, each `[rows, ...]`."""

# The default of transformers' delta rule, which is an argument and not an attribute of the layer.
_DEFAULT_CHUNK_SIZE = 64


@dataclass(frozen=True, eq=False)
class RecurrentLayer:
    """A module that mixes tokens through states which it keeps in transformers' cache.

    Attributes:
        module: The module.
        input_name: The argument that takes its input `[rows, T, width]`.
        cache_name: The argument that takes the cache.
        arguments: Its other arguments.
        input_projections: Its linear layers that take its input as it is.
        output_projection: Its linear layer that gives its output, if one does.
        takes_chunk_size: Whether its forward pass accepts that keyword.
    """

    module: nn.Module
    input_name: str
    cache_name: str
    arguments: Mapping[str, Any]
    input_projections: tuple[str, ...] = ()
    output_projection: str | None = None
    takes_chunk_size: bool = False

    def run(self, hidden: Tensor, states: States, **attributes: Any) -> tuple[Tensor, States]:
        """Continue each row of `[rows, T, width]`, and return its output and its last states.

        `states` are empty at the start of a sequence, and may be changed in place if T is 1.
        `attributes` stand in for some of the module's own.
        """
        module, cache = self.module, StateCache(states)
        inputs: dict[str, Any] = {self.input_name: hidden, self.cache_name: cache}
        length = hidden.shape[1]
        if hidden.is_cpu and 1 < length < getattr(module, "chunk_size", _DEFAULT_CHUNK_SIZE):
            # The scan would pad short rows to a whole chunk. A GPU's kernels fix their own size.
            if hasattr(module, "chunk_size"):
                attributes["chunk_size"] = length
            elif self.takes_chunk_size:
                inputs["chunk_size"] = length
        if attributes:
            module = copy.copy(module)
            vars(module).update(attributes)
        return type(module).forward(module, **{**self.arguments, **inputs}), cache.states


Recurrence = Callable[[RecurrentLayer, Tensor], Tensor]
"""Takes a layer and its input `[1, N, width]`, and returns its output `[1, N, width]`. It is
called once per recurrent layer, in order."""


def scan_bytes(module: Any) -> int:
    """Estimate what a module's scan stores per token for the backward pass, or 0 if it has none.

    Without their kernels, transformers scans in float32 and keeps each chunk's matrices for every
    head, which is several times what the layer's matmuls store. The factors are measured.
    """
    if all(hasattr(module, size) for size in ("chunk_size", "ssm_state_size", "head_dim")):
        per_head = 10 * module.chunk_size + 22 * module.ssm_state_size + 44 * module.head_dim
        return 0 if find_spec("mamba_ssm") else int(module.num_heads * per_head)
    if all(hasattr(module, size) for size in ("num_v_heads", "head_k_dim", "head_v_dim")):
        per_head = 36 * (module.head_k_dim + module.head_v_dim)
        return 0 if find_spec("fla") else int(module.num_v_heads * per_head)
    return 0


class StateCache:
    """What recurrent layers use of transformers' `Cache`, whose copies in place lose gradients."""

    def __init__(self, states: States) -> None:
        self.states = dict(states)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """Return the convolution's last inputs `[rows, channels, kernel]`, if there are any."""
        return self.states.get(("conv", layer_idx, state_idx))

    def update_conv_state(
        self,
        conv_states: Tensor,
        layer_idx: int,
        state_idx: int = 0,
        conv_kernel_size: int | None = None,
    ) -> Tensor:
        """Return the new inputs `[rows, channels, T]` behind the last ones, and keep the end."""
        earlier = self.get_conv_state(layer_idx, state_idx)
        size = conv_kernel_size or (conv_states if earlier is None else earlier).shape[-1]
        if earlier is None:
            inputs = nn.functional.pad(conv_states, (max(0, size - conv_states.shape[-1]), 0))
        else:
            inputs = torch.cat([earlier, conv_states], dim=-1)
        self.states["conv", layer_idx, state_idx] = inputs[..., -size:].contiguous()
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """Return the state `[rows, ...]`, or None at the start of a sequence."""
        return self.states.get(("recurrent", layer_idx, state_idx))

    def update_recurrent_state(
        self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0
    ) -> Tensor:
        """Keep the state after the last token."""
        self.states["recurrent", layer_idx, state_idx] = recurrent_states
        return recurrent_states

    def is_recording_past(self, layer_idx: int) -> bool:
        """Nothing is ever rolled back."""
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """Only the last state is needed."""
        return 0

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """Positions come from the position ids, so nothing is counted."""
