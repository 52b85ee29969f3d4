"""The interface of an engine, and what all engines share: AdamW, clipping and their state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from thinkrl.config.settings import Settings
from thinkrl.engine.loss_scale import LossScale
from thinkrl.engine.migration import migrate_state
from thinkrl.engine.ranks import ALONE, Ranks
from thinkrl.models.policies.base import Policy
from thinkrl.peft.adalora import AdaLoraHook
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger

Beta = Annotated[float, Field(ge=0, lt=1)]
ModuleT = TypeVar("ModuleT")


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


class Engine(ABC):
    """Accumulates gradients and applies them. A subclass says how the ranks divide that work.

    Args:
        trainables: What to train, by name. The first one's metrics have no prefix. A weight that
            is in several belongs to the last.
        config: The optimiser's settings.
        policies: Every policy that will be scored, trained or not.
        ranks: The processes that share the work.

    Attributes:
        in_lockstep: Whether a pass has collectives in it, so that all ranks must make as many.
    """

    in_lockstep: ClassVar[bool] = False

    def __init__(
        self,
        trainables: Mapping[str, Trainable],
        config: OptimizerConfig,
        policies: Sequence[Policy] = (),
        *,
        ranks: Ranks = ALONE,
    ) -> None:
        self.ranks = ranks
        self._trainables = trainables
        self._max_grad_norm = config.max_grad_norm
        self._hooks = AdaLoraHook.find_in(next(iter(trainables.values())).module)
        self._weights = _weights_by_owner(trainables)
        self._groups: dict[str, dict[str, Any]] = {
            name: {"params": list(weights.values()), "lr": trainables[name].learning_rate}
            for name, weights in self._weights.items()
        }
        self.optimizer = torch.optim.AdamW(
            list(self._groups.values()),
            betas=config.adam_betas,
            eps=config.adam_eps,
            weight_decay=config.weight_decay,
            fused=all(w.device.type in ("cpu", "cuda") for w in self._named_weights().values()),
        )
        dtypes = [getattr(policy, "compute_dtype", None) for policy in policies]
        self._scale = LossScale(is_enabled=torch.float16 in dtypes)
        self._losses: list[Tensor] = []

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of one micro-batch's weighted loss."""
        self._drop_foreign_gradients()
        self._losses.append(loss.detach())
        self._backward(loss * self._scale.value)

    def step(self, frozen: Collection[str] = ()) -> dict[str, float] | None:
        """Clip and apply the gradient, except to the `frozen` trainables, then clear it.

        If a loss or the gradient is not finite, the update is skipped.

        Returns:
            The metrics; or None if the gradient overflowed float16, and is to be taken again.
        """
        self._drop_foreign_gradients()
        own_is_finite = all(loss.isfinite() for loss in self._losses)
        is_finite = all(self.ranks.all_gather(lambda: own_is_finite, "updating the weights"))
        norms = self._update(frozen, is_allowed=is_finite)
        self._losses.clear()
        was_applied = is_finite and all(map(math.isfinite, norms.values()))
        if is_finite and not was_applied and self._scale.lower():
            return None
        self._scale.settle(was_applied)
        metrics: dict[str, float] = {}
        for name, group in self._groups.items():
            prefix = f"{name}/" if metrics else ""
            metrics |= {f"{prefix}grad_norm": norms[name], f"{prefix}learning_rate": group["lr"]}
        return {**metrics, **self._scale.metrics(), "skipped_updates": float(not was_applied)}

    def abandon_update(self) -> None:
        """Free the gradient of an update that has failed, and any moments that it left half made.

        :meta private:
        """
        self._losses.clear()
        self.optimizer.zero_grad()
        for state in self.optimizer.state.values():
            if "exp_avg_sq" not in state:
                state.clear()

    def scale_learning_rates(self, factor: float) -> None:
        """Set every learning rate to `factor` times its peak."""
        for name, group in self._groups.items():
            group["lr"] = self._trainables[name].learning_rate * factor

    @abstractmethod
    def whole(self, weight: Tensor) -> Tensor:
        """Return a weight detached and in full, all-gathered if sharded. All ranks must call it."""

    @abstractmethod
    def unsharded(
        self, module: ModuleT, *, to_save: bool = False
    ) -> AbstractContextManager[ModuleT]:
        """Yield a trainable with its full weights, for a rank to run without the others.

        Every rank must call it. For one module, the same object is yielded each time.

        Args:
            module: The module of a trainable.
            to_save: Only the main rank needs the weights, and they may be on the CPU.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return the trained weights and the optimiser's state, by the name of each weight."""
        weights = self._named_weights()
        moments = {name: self._moments(weight) for name, weight in weights.items()}
        return {
            "weights": {name: self._for_saving(weight) for name, weight in weights.items()},
            "optimizer": {name: state for name, state in moments.items() if state},
            "hooks": {str(index): hook.state_dict() for index, hook in enumerate(self._hooks)},
            "loss_scale": self._scale.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what the `state_dict` of any engine returned, on any number of ranks."""
        state = migrate_state(state, {name: t.module for name, t in self._trainables.items()})
        weights = self._named_weights()
        shapes = {name: self._shape(weight) for name, weight in weights.items()}
        if shapes != {name: weight.shape for name, weight in state["weights"].items()}:
            raise InputError("The saved weights are those of another model. Load that model.")
        with torch.no_grad():
            for name, weight in weights.items():
                self._restore(weight, state["weights"][name], state["optimizer"].get(name, {}))
        for index, hook in enumerate(self._hooks):
            hook.load_state_dict(state["hooks"][str(index)])
        self._scale.load_state_dict(state["loss_scale"])

    def _backward(self, loss: Tensor) -> None:
        loss.backward()

    @abstractmethod
    def _update(self, frozen: Collection[str], *, is_allowed: bool) -> dict[str, float]:
        """Apply and clear the gradient, and return each trainable's norm before clipping."""

    def _gradients(self, frozen: Collection[str]) -> list[Tensor]:
        """Drop the gradients of the `frozen` trainables, and return the others."""
        for name, weights in self._weights.items():
            for weight in weights.values():
                if name in frozen:
                    weight.grad = None
                elif weight.grad is None:
                    # No row reached it, so its gradient is zero, as in a padded batch. AdamW
                    # would skip it, and the update would depend on which rows were left out.
                    weight.grad = torch.zeros_like(weight)
        return _gradients_of(self._named_weights())

    def _clip_and_step(self, frozen: Collection[str], *, is_allowed: bool) -> dict[str, float]:
        """Finish `_update`, once the gradients are summed over the ranks."""
        gradients = {name: _gradients_of(weights) for name, weights in self._weights.items()}
        for tensors in gradients.values():
            self._scale.unscale(tensors)
        hooks = () if next(iter(self._groups)) in frozen else self._hooks
        for hook in hooks:
            hook.before_update()
        norms = {name: self._clip(tensors) for name, tensors in gradients.items()}
        if is_allowed and all(map(math.isfinite, norms.values())):
            self.optimizer.step()
            for hook in hooks:
                hook.after_update()
        self.optimizer.zero_grad()
        return norms

    def _clip(self, gradients: list[Tensor]) -> float:
        norm = self._norm(gradients)
        if self._max_grad_norm is not None and norm > self._max_grad_norm:
            torch._foreach_mul_(gradients, self._max_grad_norm / (norm + 1e-6))
        return norm

    def _norm(self, gradients: list[Tensor]) -> float:
        return float(self.whole(norm_of(gradients)))

    def _drop_foreign_gradients(self) -> None:
        """Drop any gradient that a caller's own backward pass left on the weights."""
        if not self._losses:
            self.optimizer.zero_grad()

    def _named_weights(self) -> dict[str, nn.Parameter]:
        return {name: w for weights in self._weights.values() for name, w in weights.items()}

    def _shape(self, weight: Tensor) -> torch.Size:
        return weight.shape

    def _for_saving(self, tensor: Tensor) -> Tensor | Callable[[], Tensor]:
        return tensor.detach()

    def _moments(self, weight: Tensor) -> dict[str, Any]:
        state = self.optimizer.state.get(weight, {})
        return {key: self._for_saving(value) for key, value in state.items()}

    def _restore(self, weight: Tensor, value: Tensor, moments: Mapping[str, Tensor]) -> None:
        weight.copy_(self._placed_like(weight, value))
        self.optimizer.state[weight] = {
            key: saved.to(weight.device, copy=True)
            if key == "step"
            else self._placed_like(weight, saved)
            for key, saved in moments.items()
        }

    def _placed_like(self, weight: Tensor, value: Tensor) -> Tensor:
        return value.to(weight, copy=True)


EngineFactory = Callable[[Mapping[str, Trainable], OptimizerConfig, Sequence[Policy]], Engine]


def norm_of(tensors: Sequence[Tensor]) -> Tensor:
    """Return the joint norm. On a CPU, torch's is 2% short at 10^8 elements, so it gets pieces."""
    pieces = [
        piece
        for t in tensors
        for piece in (t.flatten().split(2**20) if type(t) is Tensor and t.is_cpu else [t])
    ]
    return nn.utils.get_total_norm(pieces)


def _gradients_of(weights: Mapping[str, nn.Parameter]) -> list[Tensor]:
    return [weight.grad for weight in weights.values() if weight.grad is not None]


def _weights_by_owner(trainables: Mapping[str, Trainable]) -> dict[str, dict[str, nn.Parameter]]:
    owners = {w: name for name, t in trainables.items() for w in t.module.parameters()}
    weights = {}
    for name, trainable in trainables.items():
        named = trainable.module.named_parameters(prefix=name)
        weights[name] = {key: w for key, w in named if w.requires_grad and owners[w] == name}
        if not weights[name]:
            raise InputError(f"The {name} has no weights that require a gradient.")
    if any(w.requires_grad and torch.finfo(w.dtype).bits < 32 for w in owners):
        logger.warning(
            "The trained weights are in half precision, where small updates round away. Load "
            "the model with dtype=torch.float32; CausalPolicy(model, compute_dtype=...) can "
            "still compute in bfloat16."
        )
    return weights
