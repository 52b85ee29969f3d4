"""DeepSpeed ZeRO (arXiv 1910.02054): stage 2 shards gradients and moments, and 3 weights too."""

import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinkrl.engine.base import Trainable, norm_of
from thinkrl.engine.optimizers.building import OptimizerFactory
from thinkrl.engine.ranks import Ranks
from thinkrl.engine.sharded import ShardedEngine, ShardingRoot
from thinkrl.models.loading.sharded import gather_weights
from thinkrl.models.patching import checkpointable_layers
from thinkrl.models.policies.base import Policy
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.utils.errors import InputError, ThinkRLError, first_line

_MOMENTS = ("exp_avg", "exp_avg_sq")
_MAX_BUCKET = 2**27


class DeepSpeedEngine(ShardedEngine):
    """Runs every policy and trainable under one DeepSpeed engine.

    DeepSpeed steps the optimiser once for each trainable, on this rank's flat slice of it. Hooks
    on that step make clipping, freezing and loss scaling those of every other engine. `settings`
    is a DeepSpeed config, from `deepspeed_settings`.
    """

    def __init__(
        self,
        trainables: Mapping[str, Trainable],
        factory: OptimizerFactory,
        policies: Sequence[Policy],
        *,
        ranks: Ranks,
        device: torch.device,
        settings: Mapping[str, Any],
    ) -> None:
        self._device = device
        self._deepspeed = _import_deepspeed(device)
        self._shards_weights = settings["zero_optimization"]["stage"] == 3
        modules = [trainable.module for trainable in trainables.values()]
        self._make_replicas(modules if self._shards_weights else [])
        everything = ShardingRoot(dict.fromkeys([*policies, *modules]))
        if self._shards_weights:
            with _explaining_refusal():
                self._partition(everything, settings)
        super().__init__(trainables, factory, policies, ranks=ranks)
        self.optimizer.register_step_pre_hook(self._before_step)
        self.optimizer.register_step_post_hook(self._after_step)
        self._held: Collection[str] = ()
        self._hidden_gradients: dict[Tensor, Tensor] = {}
        self._norms: dict[str, float] = {}
        self._slice_states: dict[str, dict[str, Tensor]] = {}
        self._root = self._initialize(everything, policies, settings)
        for policy in policies:
            policy.set_score_hook(self._root.__call__)
        self._refresh()

    def whole(self, weight: Tensor) -> Tensor:
        if not hasattr(weight, "ds_id"):
            return weight.detach()
        with self._deepspeed.zero.GatheredParameters(weight):
            return weight.detach().clone()

    def move_towards(self, weight: Tensor, value: Tensor, rate: float) -> None:
        with self._deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
            super().move_towards(weight, value, rate)

    def bytes_to_come(self, *, with_gradients: bool = True) -> int:
        # DeepSpeed has made the moments by now, and ZeRO-3 its buffer of gradients too.
        if self._shards_weights or not with_gradients:
            return 0
        return sum(weight.nbytes for weight in self._named_weights().values()) // self.ranks.count

    def copied_bytes(self, casts: int) -> int:
        # ZeRO-3's own linear layer keeps no cast.
        return 0 if self._shards_weights else casts

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._refresh()

    def _initialize(
        self, everything: nn.Module, policies: Sequence[Policy], settings: Mapping[str, Any]
    ) -> Any:
        for policy in policies if self._shards_weights else ():
            if isinstance(policy, TransformerPolicy):
                # Ranks on different paths would ask for different weights, and wait for ever.
                policy.require_one_path("ZeRO-3 needs one path for all lengths")
        owned = list(_run_unevenly(policies, everything)) if self._shards_weights else []
        # DeepSpeed's default is 2 GB, which it allocates in every pass however little is trained.
        bucket = min(
            sum(self._shape(w).numel() for w in self._named_weights().values()), _MAX_BUCKET
        )
        zero = {"reduce_bucket_size": bucket, **settings["zero_optimization"]}
        config = {**settings, "zero_optimization": zero}
        with _explaining_refusal():
            for owner, part in owned:
                for weight in part.parameters():
                    self._deepspeed.zero.register_external_parameter(owner, weight)
            root, *_ = self._deepspeed.initialize(
                model=everything, optimizer=self.optimizer, config=config
            )
        # DeepSpeed's leaf modules would do this too, but lose the gradients of a keyword call.
        for module in (module for _, part in owned for module in part.modules()):
            module._forward_pre_hooks.clear()
            module._forward_hooks.clear()
        in_force = (root.zero_optimization_stage(), root.dp_world_size)
        if in_force != (settings["zero_optimization"]["stage"], self.ranks.count):
            raise ThinkRLError(
                f"DeepSpeed runs stage {in_force[0]} on {in_force[1]} of the {self.ranks.count} "
                "processes, which is not what was asked for."
            )
        return root

    def _partition(self, root: nn.Module, settings: Mapping[str, Any]) -> None:
        """Gather a layer at a time, and have DeepSpeed cut it in its own way."""
        offload = settings["zero_optimization"].get("offload_param", {}).get("device")
        for part in (*checkpointable_layers(root), root):
            gather_weights(root, part.parameters(), self._device)
            self._deepspeed.zero.Init(
                module=part,
                config_dict_or_path=dict(settings),
                dtype=torch.float32,
                remote_device="cpu" if offload == "cpu" else None,
            )

    def _refresh(self) -> None:
        """Make a step that changes nothing, in which DeepSpeed copies its slices to the model."""
        self._update(frozen=self._groups, is_allowed=False)

    def _backward(self, loss: Tensor) -> None:
        # DeepSpeed averages over the ranks.
        self._root.backward(loss * self.ranks.count)

    def _drop_foreign_gradients(self) -> None:
        """Leave the gradients alone: they are DeepSpeed's to clear."""

    def _update(self, frozen: Collection[str], *, is_allowed: bool) -> dict[str, float]:
        if not self._losses:
            # DeepSpeed cannot step without a backward pass.
            weight = min(self._named_weights().values(), key=lambda w: self._shape(w).numel())
            with torch.enable_grad(), self._deepspeed.zero.GatheredParameters(weight):
                self._root.backward(self._root(lambda: weight.sum() * 0))
        self._held = frozen if is_allowed else self._groups
        # If the gradient is not finite, DeepSpeed itself skips the step, and these remain.
        self._norms = dict.fromkeys(self._groups, math.nan)
        self._root.step()
        return {name: 0.0 if name in frozen else norm for name, norm in self._norms.items()}

    def _before_step(self, *_: object) -> None:
        """Unscale and clip the gradient of the one slice that DeepSpeed has left in the groups."""
        for name, group in self._groups.items():
            # DeepSpeed maps moments to weights once, so they must exist before any real step.
            if group["params"] and name not in self._slice_states:
                (flat,) = group["params"]
                moments = {key: torch.zeros_like(flat) for key in _MOMENTS}
                state = {"step": flat.new_zeros(()), **moments}
                self._slice_states[name] = self.optimizer.state[flat] = state
        (current,) = (group for group in self.optimizer.param_groups if group["params"])
        name = next(name for name, group in self._groups.items() if group is current)
        (flat,) = current["params"]
        self._scale.unscale([flat.grad])
        self._norms[name] = self._clip([flat.grad])
        if name in self._held:
            # AdamW skips a weight that has no gradient.
            self._hidden_gradients[flat], flat.grad = flat.grad, None

    def _after_step(self, *_: object) -> None:
        """Give back a hidden gradient, whose buffer DeepSpeed reuses when it offloads."""
        if self._hidden_gradients:
            flat, gradient = self._hidden_gradients.popitem()
            flat.grad = gradient

    def _norm(self, gradients: list[Tensor]) -> float:
        squared = norm_of(gradients).double().square().to(self._device)
        self.ranks.all_reduce([squared], "clipping the gradient")
        return math.sqrt(squared)

    def _shape(self, weight: Tensor) -> torch.Size:
        return torch.Size(getattr(weight, "ds_shape", weight.shape))

    def _state_of(self, weight: Tensor) -> dict[str, Tensor]:
        owners = (n for n, own in self._weights.items() if any(w is weight for w in own.values()))
        return self._slice_states[next(owners)]

    def _moments(self, weight: Tensor, save: Callable[[Tensor], Any]) -> dict[str, Any]:
        step, gather = self._state_of(weight)["step"], self._deepspeed.utils
        moments = {k: partial(gather.safe_get_full_optimizer_state, weight, k) for k in _MOMENTS}
        return {"step": step.clone(), **moments} if step else {}

    def _restore(self, weight: Tensor, value: Tensor, moments: Mapping[str, Tensor]) -> None:
        utils = self._deepspeed.utils
        setters = (utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state)
        if self._shards_weights:
            setters = (utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state)
        setters[0](weight, self._for_setting(value))
        for key in _MOMENTS if moments else ():
            setters[1](weight, self._for_setting(moments[key]), key)
        self._state_of(weight)["step"].fill_(float(moments["step"]) if moments else 0)

    def _for_setting(self, value: Tensor) -> Tensor:
        """Cut as ZeRO-3 does. Its own setter fails on a size that the ranks do not divide."""
        if not self._shards_weights:
            return value
        size = math.ceil(value.numel() / self.ranks.count)
        own = value.flatten()[size * self.ranks.index :][:size]
        return nn.functional.pad(own, (0, size - len(own)))


@contextmanager
def _explaining_refusal() -> Iterator[None]:
    try:
        yield
    except (AssertionError, ValueError) as error:
        reason = " ".join(str(error).split()[:40]) or first_line(error)
        raise InputError(f"DeepSpeed refused train.deepspeed_config: {reason}") from error


def _run_unevenly(
    policies: Sequence[Policy], root: nn.Module
) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield the modules whose number of calls depends on a rank's rows, each after an owner.

    ZeRO-3 needs the same hooks to fire on all ranks, so the owner's must gather their weights.
    """
    for policy in policies:
        if isinstance(policy, CausalPolicy):
            yield root, policy.head
        for layer in (
            policy.mixing_layers.recurrent if isinstance(policy, TransformerPolicy) else ()
        ):
            once = {*layer.input_projections, layer.output_projection}
            children = layer.module.named_children()
            yield from ((layer.module, child) for name, child in children if name not in once)


def _import_deepspeed(device: torch.device) -> Any:
    if device.type == "cpu":
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    # On a CPU it would first compile this for a minute or two, though only inference uses it.
    deepspeed.ops.__compatible_ops__.pop("deepspeed_shm_comm", None)
    return deepspeed
