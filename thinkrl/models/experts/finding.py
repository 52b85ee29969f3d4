"""Finding a model's routed experts and its routers, by what they hold and what they declare."""

import re
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

_LAYER = re.compile(r".*(?:^|\.)(\d+)\.")


class RoutedLayer(NamedTuple):
    """A decoder layer whose experts are handed a choice for each token.

    Attributes:
        number: Its place among all the layers, dense ones included.
        experts: The module that `takes_choices`.
        router: The module that makes them, if one is found.
        num_experts: Under expert parallelism, the module comes to count only its rank's own.
    """

    number: int
    experts: nn.Module
    router: nn.Module | None
    num_experts: int


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that hold the weights of a layer's routed experts, by name."""
    return {name: module for name, module in model.named_modules() if stacked_weights(module)}


def stacked_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return a module's own weights that are one matrix for each expert, `[experts, :, :]`."""
    if not hasattr(module, "num_experts"):
        return {}
    return {
        name: weight
        for name, weight in module.named_parameters(recurse=False)
        # Narrower ones are quantised, and only their own kernels can read them.
        if weight.ndim == 3 and weight.is_floating_point() and weight.element_size() > 1
    }


def takes_choices(experts: nn.Module) -> bool:
    """Whether it has transformers' experts interface: `(states, top_k_index, top_k_weights)`."""
    return hasattr(experts, "_apply_gate")


def find_routers(model: nn.Module) -> dict[nn.Module, int]:
    """Return the modules whose output transformers records as `router_logits`.

    Each comes with the place of the logits in its output, if that is a tuple.
    """
    routers = {}
    for owner in model.modules():
        if not isinstance(owner, PreTrainedModel):
            continue
        declared = (owner._can_record_outputs or {}).get("router_logits", [])
        for recorder in declared if isinstance(declared, list) else [declared]:
            for name, module in owner.named_modules():
                if _is_recorded(recorder, f".{name}", module):
                    routers[module] = getattr(recorder, "index", 1)
    return routers


def find_routed_layers(model: nn.Module) -> list[RoutedLayer]:
    """Return them in order. A router is one that transformers declares, or names like one."""
    declared = find_routers(model)
    routers = {
        name: module
        for name, module in model.named_modules()
        if module in declared or type(module).__name__.endswith("Router")
    }
    layers = []
    for name, experts in find_experts(model).items():
        if takes_choices(experts) and (layer := _LAYER.match(name)):
            router = next((m for own, m in routers.items() if own.startswith(layer[0])), None)
            count = getattr(experts, "num_experts", 0)
            layers.append(RoutedLayer(int(layer[1]), experts, router, count))
    return layers


def _is_recorded(recorder: Any, name: str, module: nn.Module) -> bool:
    """A recorder is an `OutputRecorder`, or just the class that one would name."""
    kind = getattr(recorder, "target_class", recorder)
    within = getattr(recorder, "layer_name", None)
    is_within = within is None or f".{within.strip('.')}." in f"{name}."
    return isinstance(kind, type) and isinstance(module, kind) and is_within
