"""Running experts on weights in the run's precision, with any LoRA kept in its two factors.

peft forms `W + left @ right` for all stacked experts in every forward pass. With a `LowRankWeight`
in the weight's place, the experts' own code computes `x W + (x left) right` on the tokens that were
routed to each, whichever of transformers' implementations it runs.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from thinkrl.models.experts.finding import stacked_weights, takes_choices
from thinkrl.models.patching import Forwards, overridden

_MATMULS = {"_grouped_mm", "grouped_mm", "grouped_mm_fallback", "bmm", "matmul", "__matmul__"}
_METADATA = {"shape", "size", "ndim", "dim", "numel", "dtype", "device", "requires_grad"}
_METADATA |= {"data_ptr"}
# A grouped matmul needs rows of whole 16-byte words.
_RANK_MULTIPLE = 8


def expert_forwards(model: nn.Module, modules: Collection[nn.Module], keep: bool) -> Forwards:
    """Return forward passes that give `modules` such weights, and bypass peft's wrappers of them.

    Autocast does not reach a grouped matmul, which would run in the dtype of the weights. To `keep`
    them from one pass to the next, as autocast does, is for sampling, in which they do not change.
    """
    wrappers: dict[nn.Module, list[Any]] = defaultdict(list)
    for wrapper in model.modules():
        if "parameter_name" in vars(wrapper):
            wrappers[wrapper.get_base_layer()].append(wrapper)  # type: ignore[operator]
    forwards: Forwards = {}
    for module in modules:
        # Under a device map, accelerate's own forward pass fetches the weights.
        # Under expert parallelism, that of transformers exchanges the tokens.
        is_wrapped = hasattr(module, "_hf_hook") or getattr(module, "_is_hooked", False)
        if is_wrapped or not (wrappers[module] or takes_choices(module)):
            continue
        forwards[module] = partial(_forward, module, wrappers[module], {} if keep else None)
        # The module is still called, so that the hooks which gather sharded weights fire.
        forwards |= {wrapper: wrapper.base_layer for wrapper in wrappers[module]}
    return forwards


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward(
    module: nn.Module,
    wrappers: Sequence[Any],
    kept: dict[str, Tensor] | None,
    /,
    *args: Any,
    **kw: Any,
) -> Any:
    weights = {} if kept is None or torch.is_grad_enabled() else kept
    if not weights:
        weights |= _weights(module, wrappers)
    forward = type(module).forward
    if takes_choices(module) and not all(map(suits_grouped_mm, weights.values())):
        # The loop over the experts, which transformers has wrapped in its choice of kernel.
        forward = getattr(forward, "__wrapped__", forward)
    # An instance's own attribute is found before a parameter of that name.
    with overridden((module, name, weight) for name, weight in weights.items()):
        return forward(module, *args, **kw)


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


def suits_grouped_mm(weight: Tensor) -> bool:
    """It takes no float64, and only matrices whose sides are whole 16-byte words."""
    size = weight.dtype.itemsize
    return weight.ndim < 3 or (size <= 4 and all(n * size % 16 == 0 for n in weight.shape[1:]))


class LowRankWeight(Tensor):
    """Acts as `weight + left @ right`. Only a use that it does not know makes it form that sum.

    Its `parts` are `weight` `[..., m, n]`, `left` `[..., m, r]` and `right` `[..., r, n]`.
    """

    parts: tuple[Tensor, Tensor, Tensor]

    @classmethod
    def of(cls, weight: Tensor, left: Tensor, right: Tensor) -> "LowRankWeight":
        """Lay the factors out for a grouped matmul, in the weight's dtype."""
        padding = -left.shape[-1] % _RANK_MULTIPLE
        left = nn.functional.pad(left.to(weight.dtype), (0, padding))
        right = nn.functional.pad(right.to(weight.dtype), (0, 0, 0, padding))
        return cls._holding(weight, left.contiguous(), right.contiguous())

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Compute a torch function of which an argument is such a weight."""
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if name in _METADATA:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        places = [place for place, arg in enumerate(args) if isinstance(arg, cls)]
        if name in _MATMULS and places == [1]:
            weight, left, right = args[1].parts
            inputs, _, *rest = args
            narrow = func(inputs, left, *rest, **kwargs)
            return func(inputs, weight, *rest, **kwargs) + func(narrow, right, *rest, **kwargs)
        if name == "linear" and places == [1] and len(args) == 2 and not kwargs:
            weight, left, right = args[1].parts
            narrow = func(args[0], right)
            return func(args[0], weight) + func(narrow, left)
        if name in ("bmm", "matmul", "__matmul__") and places == [0] and not kwargs:
            weight, left, right = args[0].parts
            return func(weight, args[1]) + func(left, func(right, args[1]))
        if name == "transpose" and tuple(args[1:]) in ((-2, -1), (-1, -2)):
            weight, left, right = args[0].parts
            return cls._holding(weight.mT, right.mT, left.mT)
        if name == "__getitem__" and places == [0] and _selects_experts(*args):
            return cls._holding(*(part[args[1]] for part in args[0].parts))
        args, kwargs = tree_map_only(cls, cls._formed, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def _holding(cls, weight: Tensor, left: Tensor, right: Tensor) -> "LowRankWeight":
        self = Tensor._make_subclass(cls, weight.detach(), left.requires_grad)
        self.parts = weight, left, right
        return self

    def _formed(self) -> Tensor:
        weight, left, right = self.parts
        return weight + left @ right


def _selects_experts(weight: Tensor, index: object) -> bool:
    """Whether an index selects along the first axis of a stack alone."""
    is_flat = isinstance(index, int) or (torch.is_tensor(index) and index.ndim <= 1)
    return weight.ndim == 3 and is_flat
