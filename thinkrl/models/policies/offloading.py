"""Keeping a frozen policy's weights on the host while it is not scored."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from thinkrl.models.policies.base import Policy


def own_weights(reference: Policy, policy: Policy) -> list[nn.Parameter]:
    """Return the weights that a reference does not share with the policy, as under an adapter."""
    shared = set(policy.parameters())
    return [weight for weight in reference.parameters() if weight not in shared]


class OffloadedWeights:
    """Moves frozen weights to the host. They come back while there are no gradients to hold."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        self._places = [(weight, weight.device, weight.data.cpu()) for weight in weights]
        self._release()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Put a copy of each where it was, for the block."""
        try:
            for weight, device, on_host in self._places:
                weight.data = on_host.to(device)
            yield
        finally:
            self._release()

    def _release(self) -> None:
        for weight, _, on_host in self._places:
            weight.data = on_host
