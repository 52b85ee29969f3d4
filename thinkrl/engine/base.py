"""The interface of an engine, and what all engines share: clipping, the step and its state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from thinkrl.engine.config import OptimizerChoice
from thinkrl.engine.layout import Layout
from thinkrl.engine.loss_scale import LossScale
from thinkrl.engine.microbatching import DataParallel
from thinkrl.engine.migration import migrate_state
from thinkrl.engine.optimizers.building import OptimizerFactory
from thinkrl.engine.optimizers.state import from_saved, to_saved
from thinkrl.engine.ranks import ALONE, Ranks
from thinkrl.models.policies.base import Policy
from thinkrl.peft.adalora import AdaLoraHook
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import WarnOnce, logger

ModuleT = TypeVar("ModuleT")

# bfloat16 has 8 significant bits, so a sum stops growing after this many equal terms.
_MOST_BFLOAT16_TERMS = 256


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
        factory: What makes the optimiser.
        policies: Every policy that will be scored, trained or not.
        ranks: The processes that share the work.

    Attributes:
        in_lockstep: Whether a pass has collectives in it, so that all ranks must make as many.
        layout: How the ranks divide the model.
    """

    in_lockstep: ClassVar[bool] = False
    layout = Layout()

    def __init__(
        self,
        trainables: Mapping[str, Trainable],
        factory: OptimizerFactory,
        policies: Sequence[Policy] = (),
        *,
        ranks: Ranks = ALONE,
    ) -> None:
        self.ranks = ranks
        self._trainables = trainables
        self._factory = factory
        self._max_grad_norm = factory.config.max_grad_norm
        self._hooks = AdaLoraHook.find_in(next(iter(trainables.values())).module)
        self._weights = _weights_by_owner(trainables)
        groups = [
            {"params": list(weights.values()), "lr": trainables[name].learning_rate}
            for name, weights in self._weights.items()
        ]
        self.optimizer = factory.build(groups, [item.module for item in trainables.values()])
        self._groups = dict(zip(trainables, self.optimizer.param_groups, strict=True))
        self._first_groups = {name: dict(group) for name, group in self._groups.items()}
        weight_dtypes = {weight.dtype for weight in self._named_weights().values()}
        _warn_of_lost_updates(weight_dtypes, factory.choice)
        self._sums_in_bfloat16 = torch.bfloat16 in weight_dtypes
        self._warn = WarnOnce()
        dtypes = [getattr(policy, "compute_dtype", None) for policy in policies]
        self._scale = LossScale(is_enabled=torch.float16 in dtypes)
        self._losses: list[Tensor] = []
        self._num_passes = 1

    @property
    def data_parallel(self) -> DataParallel:
        """How the ranks divide a batch.

        :meta private:
        """
        return DataParallel(self.ranks, self.in_lockstep, self.layout.ranks_per_pass)

    def expect_passes(self, count: int) -> None:
        """Say how many micro-batches the next update has.

        :meta private:
        """
        self._num_passes = count

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of one micro-batch's weighted loss."""
        self._drop_foreign_gradients()
        self._losses.append(loss.detach())
        if self._sums_in_bfloat16 and len(self._losses) > _MOST_BFLOAT16_TERMS:
            self._warn(
                "accumulation",
                f"An update sums the gradients of over {_MOST_BFLOAT16_TERMS} micro-batches in "
                "bfloat16, whose error grows fast from there. Raise "
                "train.max_tokens_per_microbatch, or make each update from fewer rows.",
            )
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
        """Free the gradient of an update that has failed.

        :meta private:
        """
        self._losses.clear()
        self.optimizer.zero_grad()

    def bytes_to_come(self, *, with_gradients: bool = True) -> int:
        """Return the memory that this rank's gradients and optimiser state have yet to take.

        Gradients are freed after each update, so what lives between updates leaves them out.

        :meta private:
        """
        total = 0
        for weight in self._named_weights().values():
            local = self._local(weight)
            if with_gradients and weight.grad is None:
                total += local.nbytes
            if not self.optimizer.state.get(weight):
                total += self._factory.state_bytes(self.optimizer, local)
        return total

    def copied_bytes(self, casts: int) -> int:
        """Return what copies of weights take in a pass, given the bytes of autocast's of them all.

        :meta private:
        """
        return casts

    def saved_bytes(self) -> tuple[int, int]:
        """Return the sizes of the trained weights and of the optimiser's state, over all ranks.

        :meta private:
        """
        weights = list(self._named_weights().values())
        if self._factory.choice.is_default:
            size = 4 * sum(self._shape(weight).numel() for weight in weights)
            return size, 2 * size
        state = sum(self._factory.state_bytes(self.optimizer, weight) for weight in weights)
        return sum(weight.nbytes for weight in weights), state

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
            to_save: Only the main rank needs the weights, and they may be on the CPU. Those of a
                transformers model are left out if they are sharded, except an adapter's.
        """

    def for_saving(self, tensor: Tensor) -> Tensor | Callable[[], Tensor]:
        """Return a weight as a state holds it.

        :meta private:
        """
        return tensor.detach()

    @torch.no_grad()
    def move_towards(self, weight: Tensor, value: Tensor, rate: float) -> None:
        """Move a weight that is not trained by `rate` of the way to a whole `value`, on all ranks.

        :meta private:
        """
        weight.lerp_(self._placed_like(weight, value), rate)

    def state_dict(self) -> dict[str, Any]:
        """Return the trained weights and the optimiser's state, by the name of each weight."""
        weights = self._named_weights()
        save = partial(self._unshared_for_saving, set())
        moments = {name: self._moments(weight, save) for name, weight in weights.items()}
        groups = {name: to_saved(self._group_state(name), save) for name in self._groups}
        own = {"optimizer_name": self._factory.choice.label, "optimizer_groups": groups}
        return {
            **({} if self._factory.choice.is_default else own),
            "weights": {name: self.for_saving(weight) for name, weight in weights.items()},
            "optimizer": {name: state for name, state in moments.items() if state},
            "hooks": {str(index): hook.state_dict() for index, hook in enumerate(self._hooks)},
            "loss_scale": self._scale.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what the `state_dict` of any engine returned, on any number of ranks."""
        saved, own = state.get("optimizer_name", "adamw"), self._factory.choice.label
        if saved != own:
            raise InputError(
                f"The saved state is that of the optimiser {saved}, and this one is {own}. Use "
                "the same, or start a new run from the saved model."
            )
        state = migrate_state(state, {name: t.module for name, t in self._trainables.items()})
        weights = self._named_weights()
        shapes = {name: self._shape(weight) for name, weight in weights.items()}
        if shapes != {name: weight.shape for name, weight in state["weights"].items()}:
            raise InputError("The saved weights are those of another model. Load that model.")
        with torch.no_grad():
            for name, weight in weights.items():
                self._restore(weight, state["weights"][name], state["optimizer"].get(name, {}))
        for name, values in state.get("optimizer_groups", {}).items():
            device = self._groups[name]["params"][0].device
            self._groups[name] |= from_saved(values, partial(Tensor.to, device=device, copy=True))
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
            self._scale.unscale(list(map(self._local, tensors)))
        hooks = () if next(iter(self._groups)) in frozen else self._hooks
        for hook in hooks:
            hook.before_update()
        norms = {name: self._clip(tensors) for name, tensors in gradients.items()}
        if is_allowed and all(map(math.isfinite, norms.values())):
            self._step()
            for hook in hooks:
                hook.after_update()
        self.optimizer.zero_grad()
        return norms

    def _step(self) -> None:
        """If memory runs out while the state is being made, leave none of it half made."""
        started = {weight for weight, state in self.optimizer.state.items() if state}
        try:
            self.optimizer.step()
        except BaseException:
            for weight in self.optimizer.state.keys() - started:
                del self.optimizer.state[weight]
            raise

    def _clip(self, gradients: list[Tensor]) -> float:
        norm = self._norm(gradients)
        if self._max_grad_norm is not None and norm > self._max_grad_norm:
            factor = self._max_grad_norm / (norm + 1e-6)
            torch._foreach_mul_(list(map(self._local, gradients)), factor)
        return norm

    def _norm(self, gradients: list[Tensor]) -> float:
        return float(norm_of(gradients))

    def _drop_foreign_gradients(self) -> None:
        """Drop any gradient that a caller's own backward pass left on the weights."""
        if not self._losses:
            self.optimizer.zero_grad()

    def _named_weights(self) -> dict[str, nn.Parameter]:
        return {name: w for weights in self._weights.values() for name, w in weights.items()}

    def _shape(self, weight: Tensor) -> torch.Size:
        return weight.shape

    def _unshared_for_saving(self, seen: set[int], tensor: Tensor) -> Any:
        """An optimiser may give all weights one tensor, which safetensors would refuse."""
        is_shared = id(tensor) in seen
        seen.add(id(tensor))
        return self.for_saving(tensor.clone() if is_shared else tensor)

    def _moments(self, weight: Tensor, save: Callable[[Tensor], Any]) -> dict[str, Any]:
        moments: dict[str, Any] = to_saved(self.optimizer.state.get(weight, {}), save)
        return moments

    def _group_state(self, name: str) -> dict[str, Any]:
        """Return what the optimiser has noted in a group, as some do with a count or a scale."""
        first = self._first_groups[name]
        return {
            key: value
            for key, value in self._groups[name].items()
            if key != "lr"
            and (key not in first or value is not first[key] or torch.is_tensor(value))
        }

    def _restore(self, weight: Tensor, value: Tensor, moments: Mapping[str, Any]) -> None:
        weight.copy_(self._placed_like(weight, value))
        copy = partial(Tensor.to, device=weight.device, copy=True)
        # AdamW's moments are sharded like their weight, and have its dtype.
        place = partial(self._placed_like, weight) if self._factory.choice.is_default else copy
        # As in torch, a count that the host reads stays there, or each would cost a sync.
        is_counted_on_device = any(map(self.optimizer.defaults.get, ("fused", "capturable")))
        place_step = copy if is_counted_on_device else partial(copy, device="cpu")
        self.optimizer.state[weight] = {
            key: from_saved(saved, place_step if key == "step" else place)
            for key, saved in moments.items()
        }

    def _placed_like(self, weight: Tensor, value: Tensor) -> Tensor:
        return value.to(weight, copy=True)

    def _local(self, weight: Tensor) -> Tensor:
        """Return the part of a weight that this rank updates."""
        return weight


EngineFactory = Callable[[Mapping[str, Trainable], OptimizerFactory, Sequence[Policy]], Engine]


def norm_of(tensors: Sequence[Tensor]) -> Tensor:
    """Return the joint norm. On a CPU, torch's is 2% short at 10^8 elements, so it gets pieces."""
    pieces = [
        piece
        for t in tensors
        for piece in (t.flatten().split(2**20) if type(t) is Tensor and t.is_cpu else [t])
    ]
    # torch would round the norm of each half-precision piece to that precision.
    widened = partial(torch.linalg.vector_norm, dtype=torch.float32)
    return nn.utils.get_total_norm([widened(p) if p.element_size() < 4 else p for p in pieces])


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
    return weights


def _warn_of_lost_updates(dtypes: set[torch.dtype], choice: OptimizerChoice) -> None:
    safe = {torch.bfloat16} if choice.weights == "bfloat16" else set()
    if any(dtype.itemsize < 4 for dtype in dtypes - safe):
        logger.warning(
            "The trained weights are in half precision, where small updates round away. For a "
            "model in bfloat16, pass optimizer={'weights': 'bfloat16'}. Or load it with "
            "dtype=torch.float32; CausalPolicy(model, compute_dtype=...) can still compute in "
            "bfloat16."
        )
