"""A frozen policy whose weights follow those of the one that is trained."""

from collections.abc import Mapping
from typing import Any

import torch

from thinkrl.engine.base import Engine
from thinkrl.models.policies.base import Policy
from thinkrl.utils.errors import InputError


class MovingAverage:
    """Keeps `follower` an exponential moving average of `leader`. Make it before any sharding.

    Args:
        follower: A copy of the leader. Under an adapter, only the adapter moves.
        leader: The policy that is trained.
        rate: The share of the way that each move goes. 1 is a copy.
        every: The updates from one move to the next.

    Attributes:
        num_bytes: What it adds to a checkpoint.
    """

    def __init__(self, follower: Policy, leader: Policy, rate: float, every: int = 1) -> None:
        self._follower, self._leader, self._rate, self._every = follower, leader, rate, every
        own = dict(follower.named_parameters())
        trained = {name: w for name, w in leader.named_parameters() if w.requires_grad}
        if any(name not in own or own[name].shape != w.shape for name, w in trained.items()):
            raise InputError("Only a copy of the policy can follow it, and this is another model.")
        self._names = list(trained)
        follower.averaged_weights = frozenset(trained)
        if getattr(follower, "compute_dtype", None) is not None:
            # In bfloat16, a small share of a small update would round away.
            for weight in (own[name] for name in trained if own[name].dtype.itemsize < 4):
                weight.data = weight.data.to(torch.float32)
        self.num_bytes = sum(own[name].nbytes for name in trained)

    def after_update(self, engine: Engine, num_updates: int) -> None:
        """Move if it is due. Every rank must call it."""
        for name in () if num_updates % self._every else self._names:
            target = engine.whole(self._leader.get_parameter(name))
            engine.move_towards(self._follower.get_parameter(name), target, self._rate)

    def state_dict(self, engine: Engine) -> dict[str, Any]:
        """Return the weights that move."""
        return {name: engine.for_saving(self._follower.get_parameter(name)) for name in self._names}

    def load_state_dict(self, engine: Engine, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        for name, value in state.items():
            engine.move_towards(self._follower.get_parameter(name), value, 1.0)
