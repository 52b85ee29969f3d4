"""Choosing what an adapter wraps in a mixture of experts.

A layer's routed experts are stacked in parameters, and a router is often a bare weight. peft adapts
those only by `target_parameters`, which it fills in by itself for just a few architectures.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from thinkrl.models.experts.finding import find_experts, find_routers, stacked_weights
from thinkrl.peft.config import PeftConfig
from thinkrl.utils.errors import InputError

_FUSED, _HALVES = "gate_up_proj", ("gate_proj", "up_proj")


class ExpertTargets:
    """The parameters of a model's experts and routers that a `peft` section asks for.

    No adapter may touch the modules that `frozen` names.

    Attributes:
        linear_routers: The names of the routers that subclass `nn.Linear`. They return more than
            a linear layer does, so peft cannot wrap them as one.
    """

    def __init__(self, model: PreTrainedModel, config: PeftConfig, frozen: Collection[str]) -> None:
        self._config = config
        prefixes = tuple(f"{name}." for name in frozen)
        modules = {n: m for n, m in model.named_modules() if not f"{n}.".startswith(prefixes)}
        experts, routers = find_experts(model), find_routers(model)
        self._all_parameters = [name for name, _ in model.named_parameters()]
        self._parameters = [
            f"{name}.{weight}"
            for name, module in modules.items()
            for weight in (stacked_weights(module) if name in experts else ())
        ]
        own_weights = {
            n: m for n, m in modules.items() if m in routers and "weight" in m._parameters
        }
        self._parameters += [f"{name}.weight" for name in own_weights]
        self.linear_routers = [n for n, m in own_weights.items() if isinstance(m, nn.Linear)]
        others = {*routers, model.get_output_embeddings(), getattr(model, "score", None)}
        self._linears = [
            name for name, m in modules.items() if isinstance(m, nn.Linear) and m not in others
        ]

    def apply(self, settings: Any) -> None:
        """Change peft's config so that the adapter reaches them if its method can."""
        is_left_to_peft = (
            isinstance(self._config.target_modules, str)
            or "target_parameters" in self._config.options
        )
        if not self._parameters or self._config.prefix_length or is_left_to_peft:
            return
        if self._config.method in ("lora", "qlora"):
            self._reach(settings)
            return
        if only_these := self._names_without_a_layer():
            raise InputError(
                f"peft.target_modules: '{only_these[0]}' names routed experts or a router, which "
                f"{self._config.method} cannot adapt. Remove the name, or set peft.method=lora."
            )
        if self._config.method == "dora":
            settings.target_modules = self._linears_alone()

    def _reach(self, settings: Any) -> None:
        targets = self._config.target_names
        chosen = [p for p in self._parameters if targets is None or _is_named(p, targets)]
        if not chosen or not self._fits_the_checkpoint(chosen):
            return
        settings.target_parameters = self._shortest(chosen)
        if targets is not None:
            settings.target_modules = set(targets) - set(self._names_without_a_layer())
        has_both_halves = targets is None or set(_HALVES) <= {_leaf(name) for name in targets}
        if not has_both_halves and settings.target_modules & set(_HALVES):
            settings.target_modules = self._linears_alone() - set(self._names_without_a_layer())
        if has_both_halves and _FUSED in map(_leaf, chosen):
            # Two layers in one matrix get the rank of two, as in peft's own conversion.
            pattern = rf".*\.{re.escape(_FUSED)}"
            settings.rank_pattern = {pattern: 2 * settings.r}
            settings.alpha_pattern = {pattern: 2 * settings.lora_alpha}

    def _fits_the_checkpoint(self, chosen: Iterable[str]) -> bool:
        """A run goes on with the adapter that it began with, which may be peft's own choice."""
        if self._config.checkpoint_tensors is None:
            return True
        saved = {name.partition(".lora_A.")[0] for name in self._config.checkpoint_tensors}
        # peft nests one wrapper in another for each further parameter of a module.
        depths = Counter(name.rpartition(".")[0] for name in chosen)
        innermost = (module + ".base_layer" * (depth - 1) for module, depth in depths.items())
        return all(any(_ends_with(name, wrapper) for name in saved) for wrapper in innermost)

    def _shortest(self, chosen: Collection[str]) -> list[str]:
        """Name the parameters by their endings, which hold in any class around the same trunk."""
        others = set(self._all_parameters).difference(chosen)
        endings = {name: _with_parent(name) for name in chosen}
        taken = {e for e in set(endings.values()) if any(_ends_with(name, e) for name in others)}
        return sorted({name if ending in taken else ending for name, ending in endings.items()})

    def _names_without_a_layer(self) -> list[str]:
        return [
            target
            for target in self._config.target_names or ()
            if any(_is_named(name, [target]) for name in self._parameters)
            and not any(_ends_with(name, target) for name in self._linears)
        ]

    def _linears_alone(self) -> set[str]:
        """In some models, peft takes a bare `down_proj` to mean the experts too, and fails."""
        targets = self._config.target_names or {_leaf(name) for name in self._linears}
        shared = {t for t in targets if any(_is_named(name, [t]) for name in self._parameters)}
        named = {_with_parent(name) for name in self._linears if _leaf(name) in shared}
        return named | {target for target in targets if target not in shared or "." in target}


def _is_named(parameter: str, targets: Iterable[str]) -> bool:
    """A target may name the parameter, its module, or one of the layers that are fused in it."""
    module, _, leaf = parameter.rpartition(".")
    names = [parameter, module, *(f"{module}.{half}" for half in _HALVES if leaf == _FUSED)]
    return any(_ends_with(name, target) for name in names for target in targets)


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _with_parent(name: str) -> str:
    return ".".join(name.split(".")[-2:])
