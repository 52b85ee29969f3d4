"""Running experts on weights in the run's precision, with any LoRA kept in its two factors."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from thinkrl.models.experts.finding import find_experts, stacked_weights, takes_choices
from thinkrl.models.experts.low_rank import LowRankWeight

Forwards = dict[nn.Module, Callable[..., Any]]


class ExpertWeights:
    """Gives modules other weights for the length of each of their forward passes.

    Autocast does not reach a grouped matmul, which would run in the dtype of the weights.

    Attributes:
        kept: If set, it holds each module's weights from one pass to the next, as autocast does
            for linear layers. That is for sampling, in which they do not change.
    """

    def __init__(self) -> None:
        self.kept: dict[nn.Module, dict[str, Tensor]] | None = None

    def forwards(self, model: nn.Module, modules: Collection[nn.Module]) -> Forwards:
        """Return forward passes for `modules`, and for peft's wrappers around their parameters."""
        wrappers: dict[nn.Module, list[Any]] = defaultdict(list)
        for wrapper in model.modules():
            if "parameter_name" in vars(wrapper):
                wrappers[wrapper.get_base_layer()].append(wrapper)  # type: ignore[operator]
        forwards: Forwards = {}
        for module in modules:
            # Under a device map, accelerate's own forward pass fetches the weights.
            if hasattr(module, "_hf_hook") or not (wrappers[module] or takes_choices(module)):
                continue
            forwards[module] = partial(self._forward, module, wrappers[module])
            # The module is still called, so that the hooks which gather sharded weights fire.
            forwards |= {wrapper: wrapper.base_layer for wrapper in wrappers[module]}
        return forwards

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, module: nn.Module, wrappers: Sequence[Any], /, *args: Any, **kw: Any) -> Any:
        kept = {} if self.kept is None or torch.is_grad_enabled() else self.kept
        if module not in kept:
            kept[module] = _weights(module, wrappers)
        weights, forward = kept[module], type(module).forward
        if takes_choices(module) and not all(map(_suits_grouped_mm, weights.values())):
            # The loop over the experts, which transformers has wrapped in its choice of kernel.
            forward = getattr(forward, "__wrapped__", forward)
        # An instance's own attribute is found before a parameter of that name.
        vars(module).update(weights)
        try:
            return forward(module, *args, **kw)
        finally:
            for name in weights:
                del vars(module)[name]


def loop_over_odd_experts(model: PreTrainedModel) -> None:
    """Choose, for good, transformers' loop for experts on which its default kernel would fail."""
    for experts in filter(takes_choices, find_experts(model).values()):
        if not all(map(_suits_grouped_mm, stacked_weights(experts).values())):
            model.set_experts_implementation("eager")
            return


def _weights(module: nn.Module, wrappers: Sequence[Any]) -> dict[str, Tensor]:
    stacked = stacked_weights(module)
    weights = {name: _in_precision(weight) for name, weight in stacked.items()}
    for wrapper in wrappers:
        name, adapters = wrapper.parameter_name, _acting_adapters(wrapper)
        if adapters and name in stacked:
            lefts, rights, scales = zip(*map(wrapper.get_delta_factors, adapters), strict=True)
            right = torch.cat([r * scale for r, scale in zip(rights, scales, strict=True)], -2)
            weights[name] = LowRankWeight.of(weights[name], torch.cat(lefts, -1), right)
        elif adapters:
            # A router or a bias, which is no larger than its factors.
            weights[name] = sum(map(wrapper.get_delta_weight, adapters), wrapper.get_param())
    return weights


def _acting_adapters(wrapper: Any) -> list[str]:
    if wrapper.disable_adapters and wrapper.merged:
        wrapper.unmerge()
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def _in_precision(weight: Tensor) -> Tensor:
    device = weight.device.type
    is_cast = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
    return weight.to(torch.get_autocast_dtype(device)) if is_cast else weight


def _suits_grouped_mm(weight: Tensor) -> bool:
    """It takes no float64, and only matrices whose sides are whole 16-byte words."""
    size = weight.dtype.itemsize
    return weight.ndim < 3 or (size <= 4 and all(n * size % 16 == 0 for n in weight.shape[1:]))
