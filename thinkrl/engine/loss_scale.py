"""Dynamic loss scaling (arXiv 1710.03740), which keeps small float16 gradients above zero."""

from collections.abc import Mapping

import torch
from torch import Tensor

_START, _GROWTH_INTERVAL = 2.0**14, 200


class LossScale:
    """The factor that a loss is multiplied by before its backward pass.

    torch's `GradScaler` drops an update that overflows. Rollouts cost too much for that, so here
    the scale is lowered and the gradient is taken again.

    Attributes:
        value: The factor. It stays 1 unless the scale is enabled.
    """

    def __init__(self, *, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self.value = self._settled = _START if is_enabled else 1.0
        self._num_calm_updates = 0

    def unscale(self, gradients: list[Tensor]) -> None:
        """Divide the gradients by the factor, in place."""
        if self.value != 1 and gradients:
            torch._foreach_mul_(gradients, 1 / self.value)

    def lower(self) -> bool:
        """Lower the factor after an overflow, and return whether there was room to."""
        if self.value == 1:
            return False
        self.value, self._num_calm_updates = max(1.0, self.value / 4), 0
        return True

    def settle(self, was_applied: bool) -> None:
        """End an update. If it failed at every scale, the scale was not at fault and goes back."""
        if not was_applied:
            self.value = self._settled
        elif self._is_enabled:
            self._num_calm_updates += 1
            if self._num_calm_updates % _GROWTH_INTERVAL == 0:
                self.value *= 2
            self._settled = self.value

    def metrics(self) -> dict[str, float]:
        """Return the factor, if it is in use."""
        return {"loss_scale": self.value} if self._is_enabled else {}

    def state_dict(self) -> dict[str, float]:
        """Return the state, which is empty if the scale is not in use."""
        state = {"value": self.value, "num_calm_updates": self._num_calm_updates}
        return state if self._is_enabled else {}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """Restore what `state_dict` returned, unless the precision has changed since."""
        if self._is_enabled and state:
            self.value = self._settled = state["value"]
            self._num_calm_updates = int(state["num_calm_updates"])
