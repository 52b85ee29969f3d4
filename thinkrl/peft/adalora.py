"""AdaLoRA's work around each update (arXiv 2303.10512), which peft leaves to the training loop."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

_IMPORTANCE = ("ipt", "exp_avg_ipt", "exp_avg_unc")
# A resumed run keeps its schedule even if it is made longer, as pruned directions are gone.
_PLAN = ("total_step", "tinit", "tfinal", "deltaT", "rank_pattern")


class AdaLoraHook:
    """Adds the orthogonality penalty before an update, and reallocates rank after it."""

    def __init__(self, tuner: Any) -> None:
        self._tuner = tuner
        self._config = tuner.peft_config[tuner.trainable_adapter_name]
        self._num_updates = 0

    @classmethod
    def find_in(cls, model: nn.Module) -> list["AdaLoraHook"]:
        """Return a hook for each AdaLoRA adapter that is being trained in `model`."""
        return [cls(module) for module in model.modules() if "rankallocator" in vars(module)]

    def before_update(self) -> None:
        """Add the penalty's gradient. peft adds the penalty only to a loss that the model makes."""
        factors = [
            weight if "lora_A" in name else weight.T
            for name, weight in self._tuner.named_parameters()
            if "lora_A" in name or "lora_B" in name
        ]
        gaps = [(f @ f.T - torch.eye(len(f), device=f.device)).norm() for f in factors]
        (self._config.orth_reg_weight * torch.stack(gaps).mean()).backward()

    def after_update(self) -> None:
        """Rate each direction by its gradient, which is still there, and prune to the budget."""
        self._num_updates += 1
        self._tuner.update_and_allocate(self._num_updates)

    def state_dict(self) -> dict[str, Any]:
        """Return the importance scores, the schedule and the directions that are kept."""
        importance = {name: getattr(self._tuner.rankallocator, name) for name in _IMPORTANCE}
        plan = {name: getattr(self._config, name) for name in _PLAN}
        return {"num_updates": self._num_updates, **plan, **importance}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._num_updates = state["num_updates"]
        for name in _PLAN:
            setattr(self._config, name, state[name])
        device = next(self._tuner.parameters()).device
        for name in _IMPORTANCE:
            scores = {key: value.to(device, copy=True) for key, value in state[name].items()}
            setattr(self._tuner.rankallocator, name, scores)
