"""Context parallelism by exchanging tokens for heads (DeepSpeed-Ulysses, arXiv 2309.14509).

Each rank runs the layers on a slice of a pass's tokens. For attention it trades that for all the
tokens of some heads, so any kernel over a prefix tree works unchanged.

The backward pass of every exchange sums what the ranks send. So the ranks, which all arrive at the
same loss, each take the gradient of their share of it, and add up their weights' gradients.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import cast

from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh

from thinkrl.models.attention.interface import Attention, AttentionOptions
from thinkrl.models.attention.layers import TokenMixing
from thinkrl.models.attention.recurrent import Recurrence, RecurrentLayer


@dataclass(frozen=True)
class ContextParallel:
    """The ranks that divide the tokens of each pass. Without a `mesh`, this one has them all."""

    mesh: DeviceMesh | None = None

    @property
    def size(self) -> int:
        """The number of ranks."""
        return 1 if self.mesh is None else self.mesh.size()

    def own(self, tokens: Tensor) -> Tensor:
        """Return this rank's slice of `[N, ...]`. Zeros at the end make the slices equally long."""
        if self.mesh is None:
            return tokens
        slices: Tensor = self._padded(tokens).unflatten(0, (self.size, -1))
        return slices[self.mesh.get_local_rank()]

    def gather(self, own: Tensor, length: int) -> Tensor:
        """Undo `own`, for `length` tokens."""
        if self.mesh is None:
            return own
        return self._exchange(own.expand(self.size, *own.shape)).flatten(0, 1)[:length]

    def mixing(self, whole: TokenMixing, length: int) -> TokenMixing:
        """Return what mixes this rank's slice of `length` tokens, as `whole` does all of them."""
        if self.mesh is None:
            return whole
        attend = partial(self._attend, whole.attention, length)
        return TokenMixing(attend, partial(self._recur, whole.recurrence, length))

    def _attend(
        self,
        attention: Attention,
        length: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
    ) -> Tensor:
        # With fewer KV heads than ranks, several ranks get a copy of each.
        copies = self.size // math.gcd(self.size, key.shape[1])
        if copies > 1:
            key, value = (states.repeat_interleave(copies, dim=1) for states in (key, value))
        if options.sinks is not None:
            options = options._replace(sinks=self.own(options.sinks))
        query, key, value = (self._own_heads(states, length) for states in (query, key, value))
        output = self._padded(attention(query, key, value, options)[0])
        by_rank = self._exchange(output.unflatten(0, (self.size, -1)))
        return by_rank.transpose(0, 1).flatten(1, 2)[None]

    def _own_heads(self, states: Tensor, length: int) -> Tensor:
        """From `[1, H, N / size, D]` to `[1, H / size, N, D]`."""
        by_rank = self._exchange(states[0].unflatten(0, (self.size, -1)).transpose(1, 2))
        return by_rank.flatten(0, 1)[None, :length].transpose(1, 2)

    def _recur(
        self, recurrence: Recurrence, length: int, layer: RecurrentLayer, hidden: Tensor
    ) -> Tensor:
        """A scan goes through the tokens in order, so every rank runs all of it."""
        return self.own(recurrence(layer, self.gather(hidden[0], length)[None])[0])[None]

    def _padded(self, tokens: Tensor) -> Tensor:
        return nn.functional.pad(tokens, (0, 0) * (tokens.ndim - 1) + (0, -len(tokens) % self.size))

    def _exchange(self, parts: Tensor) -> Tensor:
        """Send part i of `[size, ...]` to rank i, and return what each has sent to this one."""
        mesh = cast(DeviceMesh, self.mesh)
        received = collectives.all_to_all_single(parts.contiguous(), None, None, mesh)
        waited: Tensor = collectives.wait_tensor(received)
        return waited
