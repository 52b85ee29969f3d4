"""Tensor and expert parallelism, by the plans and the layers that transformers has for a model."""

import re
from collections.abc import Iterator, Mapping

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.distributed.parallel_utils import replace_layer_number_by_wildcard
from transformers.distributed.tensor_parallel import apply_tensor_parallelism

from thinkrl.engine.layout import Layout, Meshes
from thinkrl.models.experts.finding import find_experts, stacked_weights
from thinkrl.models.patching import overridden
from thinkrl.utils.errors import InputError

Plan = dict[str, str]
"""The style of each module or weight, by its name in the model."""

_DISPATCH = "ep_dispatch_experts"
# transformers all-reduces such a gradient in every pass, with that of the earlier passes in it.
_PARTIAL = "replicated_with_grad_allreduce"
# These give a head to several ranks if there are too few, which `check_layout` refuses.
_SIMPLER = {"unit_colwise": "colwise", "unit_rowwise": "rowwise"}
# FSDP and DTensor disagree on who holds which rows if those do not divide evenly. Layers of these
# styles give every rank their whole output, so they can stay undivided, as for an odd vocabulary.
_GATHERING = ("embedding_rowwise", "colwise_gather_output", "colwise_rep")
# The factor of a LoRA adapter that lies on the divided side of its layer.
_DIVIDED_FACTOR = {"colwise": "lora_B", "rowwise": "lora_A"}
_HEAD_NORM = re.compile(r"(q|k|v|query|key)_(layer)?norm")


def check_layout(skeleton: PreTrainedModel, layout: Layout) -> None:
    """Raise an `InputError` if a model, which may be without weights, cannot be divided so."""
    name = skeleton.config.model_type
    experts = find_experts(skeleton)
    if layout.expert > 1 and _DISPATCH not in skeleton.ep_plan.values():
        lacks = "transformers has no plan for its experts" if experts else "it has no experts"
        raise InputError(f"train.expert_parallel does not work with {name}: {lacks}. Remove it.")
    for stack in (w for module in experts.values() for w in stacked_weights(module).values()):
        _check_divides("expert_parallel", layout.expert, len(stack), f"{name}'s experts")
    if layout.tensor > 1:
        if not (plan := _tensor_plan(skeleton, layout)) or not skeleton.base_model.tp_plan:
            raise InputError(
                f"train.tensor_parallel does not work with {name}: transformers has no plan for "
                "it. Remove the key; FSDP and train.context_parallel need none."
            )
        for count in _head_counts(skeleton, plan):
            _check_divides("tensor_parallel", layout.tensor, count, f"{name}'s query or KV heads")
        for key, weight in skeleton.named_parameters():
            if plan.get(key) == "colwise":
                _check_divides("tensor_parallel", layout.tensor, len(weight), f"the rows of {key}")
    if layout.context > 1:
        key = "context_parallel" if layout.tensor == 1 else "context_parallel x tensor_parallel"
        heads = skeleton.config.get_text_config().num_attention_heads
        _check_divides(key, layout.ranks_per_pass, heads, f"{name}'s attention heads")


class ModelParallel:
    """Divides the layers of a model, a part at a time.

    Attributes:
        experts: The modules that hold only some of a layer's experts.
    """

    def __init__(self, model: PreTrainedModel, meshes: Meshes) -> None:
        self._model, self._meshes = model, meshes
        check_layout(model, layout := meshes.layout)
        tensor_plan = _tensor_plan(model, layout) if layout.tensor > 1 else {}
        self._tensor_plan = {name: s for name, s in tensor_plan.items() if s != _PARTIAL}
        self._expert_plan = _expanded(model, model.ep_plan) if layout.expert > 1 else {}
        weights = dict(model.named_parameters())
        self._partial = [
            n for n, style in tensor_plan.items() if style == _PARTIAL and n in weights
        ]
        dispatched = (name for name, style in self._expert_plan.items() if style == _DISPATCH)
        self.experts = set(map(model.get_submodule, dispatched))

    @property
    def partial(self) -> set[nn.Parameter]:
        """The weights that a rank applies only to its own heads, for a part of their gradient."""
        return set(map(self._model.get_parameter, self._partial))

    def divide(self, part: nn.Module) -> None:
        """Divide the modules in `part` that have not been. Their weights must be whole."""
        inside, meshes = set(part.modules()), self._meshes
        names = {name for name, module in self._model.named_modules() if module in inside}
        places: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
        for module in inside:
            for key, weight in module.named_parameters(recurse=False):
                places.setdefault(weight, []).append((module, key))
        # transformers knows a tied weight by one name only, and divides it in that place alone.
        for weight, (_, *others) in places.items():
            for module, key in others:
                module._parameters[key] = nn.Parameter(weight, weight.requires_grad)
        tensor = meshes.dense["tensor"]
        if plan := _take(self._tensor_plan, names):
            with overridden([(self._model, "_mesh_manager", None)]):
                apply_tensor_parallelism(self._model, tensor, plan)
        if plan := _take(self._expert_plan, names):
            # By default it would choose by whether a pass has gradients, and round differently.
            experts = meshes.experts["expert"]
            apply_expert_parallelism(self._model, experts, tensor, plan, "all_to_all")
        for (first, first_key), *others in places.values():
            for module, key in others:
                module._parameters[key] = first._parameters[first_key]


def _take(plan: Plan, modules: set[str]) -> Plan:
    """Remove and return the entries for these modules and their weights, in their order."""
    names = [name for name in plan if name in modules or name.rpartition(".")[0] in modules]
    return {name: plan.pop(name) for name in names}


def _tensor_plan(model: PreTrainedModel, layout: Layout) -> Plan:
    rules = {name: _SIMPLER.get(style, style) for name, style in model.tp_plan.items()}
    taken = tuple(model.ep_plan) if layout.expert > 1 else ()
    plan = _expanded(model, {n: style for n, style in rules.items() if not n.startswith(taken)})
    for name, weight in model.named_parameters(remove_duplicate=False):
        if plan.get(name) in _GATHERING and len(weight) % layout.tensor:
            _take(plan, {name.rpartition(".")[0]})
    plan |= dict.fromkeys(_unplanned_head_norms(model, plan), _PARTIAL)
    # A weight can be tied only if all who use it divide it.
    users: dict[Tensor, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        users.setdefault(weight, []).append(name)
    for names in users.values():
        if not all(name in plan for name in names):
            _take(plan, {name.rpartition(".")[0] for name in names if len(names) > 1})
    return plan


def _unplanned_head_norms(model: PreTrainedModel, plan: Plan) -> list[str]:
    """Return the weights of QK norms that see only a rank's heads. Some plans leave them out."""
    found = []
    for name, module in model.named_modules():
        children = {f"{name}.{key}": key for key, _ in module.named_children()}
        styles = (plan.get(path) or plan.get(f"{path}.base_layer") for path in children)
        if "colwise" not in styles:
            continue
        for path in (path for path, key in children.items() if _HEAD_NORM.fullmatch(key)):
            for key, weight in model.get_submodule(path).named_parameters(path):
                if key in plan:
                    continue
                if weight.shape != (getattr(module, "head_dim", None),):
                    raise InputError(
                        f"train.tensor_parallel does not work with this {model.config.model_type}: "
                        f"transformers has no plan for {key}. Remove the key."
                    )
                found.append(key)
    return found


def _expanded(model: nn.Module, rules: Mapping[str, str]) -> Plan:
    """Name each layer in place of `*`. A module's weights come before it, as transformers wants."""
    plan: Plan = {}
    for name, module in model.named_modules():
        style = rules.get(pattern := replace_layer_number_by_wildcard(name))
        for path, layer in _divided_layers(name, module, style):
            for key, _ in layer.named_parameters(recurse=False):
                if own := rules.get(f"{pattern}.{key}", style):
                    plan[f"{path}.{key}"] = own
            if style:
                plan[path] = style
    return plan


def _divided_layers(
    name: str, module: nn.Module, style: str | None
) -> Iterator[tuple[str, nn.Module]]:
    """Yield a module, or the layers in it that take its style if it has a LoRA adapter."""
    if style is not None and hasattr(module, "original_module"):
        if style not in _GATHERING:
            raise InputError(
                f"train.tensor_parallel cannot divide {name}, which the adapter has in "
                "modules_to_save. Remove the key, or merge the adapter with 'thinkrl export'."
            )
        return
    if style is None or not hasattr(module, "base_layer"):
        yield name, module
        return
    yield f"{name}.base_layer", module.get_submodule("base_layer")
    if factor := _DIVIDED_FACTOR.get(style):
        for adapter, layer in module.get_submodule(factor).named_children():
            yield f"{name}.{factor}.{adapter}", layer


def _head_counts(model: nn.Module, plan: Plan) -> Iterator[int]:
    """Yield the number of heads in each projection that is divided between its heads."""
    for name, module in model.named_modules():
        size = getattr(module, "head_dim", None)
        for key, child in module.named_children() if isinstance(size, int) else ():
            style = plan.get(f"{name}.{key}")
            side = {"colwise": "out_features", "rowwise": "in_features"}.get(style or "")
            if side and getattr(child, side) % size == 0:
                yield getattr(child, side) // size


def _check_divides(key: str, size: int, count: int, what: str) -> None:
    if count % size:
        divisors = ", ".join(str(n) for n in range(1, count + 1) if count % n == 0)
        raise InputError(
            f"train.{key} is {size}, which does not divide the {count} of {what}. Use one of: "
            f"{divisors}."
        )
