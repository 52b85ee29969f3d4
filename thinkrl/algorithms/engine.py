"""How gradients are applied."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger
from thinkrl.utils.settings import Settings

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(Settings):
    """The settings of AdamW."""

    learning_rate: NonNegativeFloat = 1e-6
    """The peak learning rate."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay."""
    adam_betas: tuple[Beta, Beta] = (0.9, 0.999)
    """The decay of the two moment estimates."""
    adam_eps: PositiveFloat = 1e-8
    """Added to the denominator of each update."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Scale larger gradients down to this norm. Null is off."""


@dataclass(frozen=True)
class Trainable:
    """A module with a learning rate of its own. Its gradient is clipped on its own, too."""

    module: nn.Module
    learning_rate: float


class UpdateHook(Protocol):
    """Work that belongs to each update whatever the algorithm, such as an adapter's own."""

    def before_update(self) -> None:
        """Add to the gradient, before it is clipped."""

    def after_update(self) -> None:
        """Act on the new weights. The gradient is still there."""

    def state_dict(self) -> dict[str, Any]:
        """Return the hook's state."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""


class Engine(Protocol):
    """Accumulates gradients and applies them."""

    def total(self, value: Tensor) -> Tensor:
        """Return the sum of `value` over all ranks."""

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of one part's weighted loss."""

    def step(self, frozen: Collection[str] = ()) -> dict[str, float]:
        """Clip and apply the gradient, except to the `frozen` trainables, then clear it."""

    def scale_learning_rates(self, factor: float) -> None:
        """Set every learning rate to `factor` times its peak."""

    def state_dict(self) -> dict[str, Any]:
        """Return the trained weights and the optimiser's state."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""


class LocalEngine:
    """The `Engine` for one device.

    Args:
        trainables: What to train, by name. The first one's metrics have no prefix. A weight that
            is in several belongs to the last.
        config: The optimiser's settings.
        hooks: They run around each update of the first trainable.
    """

    def __init__(
        self,
        trainables: Mapping[str, Trainable],
        config: OptimizerConfig,
        hooks: Sequence[UpdateHook] = (),
    ) -> None:
        self._hooks = hooks
        self._trainables = trainables
        self._max_grad_norm = config.max_grad_norm
        self._weights: dict[str, nn.Parameter] = {}
        owners = {w: name for name, t in trainables.items() for w in t.module.parameters()}
        groups = []
        for name, trainable in trainables.items():
            named = trainable.module.named_parameters(prefix=name)
            weights = {key: w for key, w in named if w.requires_grad and owners[w] == name}
            if not weights:
                raise InputError(f"The {name} has no weights that require a gradient.")
            self._weights.update(weights)
            groups.append({"params": list(weights.values()), "lr": trainable.learning_rate})
        if any(torch.finfo(weight.dtype).bits < 32 for weight in self._weights.values()):
            logger.warning(
                "The trained weights are in half precision, where small updates round away. Load "
                "the model with dtype=torch.float32; CausalPolicy(model, compute_dtype=...) can "
                "still compute in bfloat16."
            )
        self.optimizer = torch.optim.AdamW(
            groups,
            betas=config.adam_betas,
            eps=config.adam_eps,
            weight_decay=config.weight_decay,
            fused=all(weight.device.type in ("cpu", "cuda") for weight in self._weights.values()),
        )
        self._losses: list[Tensor] = []

    def total(self, value: Tensor) -> Tensor:
        """See `Engine.total`."""
        return value

    def backward(self, loss: Tensor) -> None:
        """See `Engine.backward`."""
        self._drop_foreign_gradients()
        self._losses.append(loss.detach())
        loss.backward()

    def step(self, frozen: Collection[str] = ()) -> dict[str, float]:
        """See `Engine.step`. If a loss or the gradient is not finite, the update is skipped."""
        self._drop_foreign_gradients()
        hooks = () if next(iter(self._trainables)) in frozen else self._hooks
        for hook in hooks:
            hook.before_update()
        metrics: dict[str, float] = {}
        is_finite = all(loss.isfinite() for loss in self._losses)
        for name, group in zip(self._trainables, self.optimizer.param_groups, strict=True):
            for weight in group["params"]:
                # A weight that no row reached has a zero gradient, as it would in a padded batch.
                # AdamW would skip it, and the update would depend on which rows were left out.
                if name in frozen:
                    weight.grad = None
                elif weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
            norm = self._clip(group["params"])
            prefix = f"{name}/" if metrics else ""
            metrics |= {f"{prefix}grad_norm": float(norm), f"{prefix}learning_rate": group["lr"]}
            is_finite = is_finite and bool(norm.isfinite())
        if is_finite:
            self.optimizer.step()
            for hook in hooks:
                hook.after_update()
        self.optimizer.zero_grad()
        self._losses.clear()
        return {**metrics, "skipped_updates": float(not is_finite)}

    def scale_learning_rates(self, factor: float) -> None:
        """See `Engine.scale_learning_rates`."""
        peaks = (trainable.learning_rate for trainable in self._trainables.values())
        for group, peak in zip(self.optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * factor

    def state_dict(self) -> dict[str, Any]:
        """See `Engine.state_dict`. Weights and moments are keyed by name."""
        moments = self.optimizer.state
        return {
            "weights": {name: weight.detach() for name, weight in self._weights.items()},
            "optimizer": {n: dict(moments[w]) for n, w in self._weights.items() if w in moments},
            "hooks": {str(index): hook.state_dict() for index, hook in enumerate(self._hooks)},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """See `Engine.load_state_dict`."""
        shapes = {name: weight.shape for name, weight in self._weights.items()}
        if shapes != {name: weight.shape for name, weight in state["weights"].items()}:
            raise InputError("The saved weights are those of another model. Load that model.")
        with torch.no_grad():
            for name, weight in self._weights.items():
                weight.copy_(state["weights"][name])
        moments = {
            index: {key: value.clone() for key, value in state["optimizer"][name].items()}
            for index, name in enumerate(self._weights)
            if name in state["optimizer"]
        }
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
        for index, hook in enumerate(self._hooks):
            hook.load_state_dict(state["hooks"][str(index)])

    def _drop_foreign_gradients(self) -> None:
        """Drop any gradient that a caller's own backward pass left on the weights."""
        if not self._losses:
            self.optimizer.zero_grad()

    def _clip(self, weights: list[nn.Parameter]) -> Tensor:
        norm = nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])
        if self._max_grad_norm is not None and norm > self._max_grad_norm:
            nn.utils.clip_grads_with_norm_(weights, self._max_grad_norm, norm)
        return norm
