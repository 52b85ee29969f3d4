"""A model's tensors as its checkpoint would hold them, one layer at a time, adapters merged."""

import copy
import re
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from thinkrl.models.loading.sharded import whole_tensor
from thinkrl.models.patching import overridden
from thinkrl.utils.errors import InputError, first_line

Whole = Callable[[Tensor], Tensor]
NamedTensors = Iterator[tuple[str, Tensor]]


def identity(parameter: Tensor) -> Tensor:
    """The `whole` of a model that is not sharded."""
    return parameter


def check_mergeable(model: PreTrainedModel) -> None:
    """Refuse an adapter that cannot be written as new values of the model's own tensors."""
    if not hasattr(model, "get_base_model"):
        return
    if model.active_peft_config.is_prompt_learning:
        raise InputError(
            "An adapter with virtual tokens cannot be merged, as it changes no weights. "
            "Choose another peft.method, or set rollout.sampler=local."
        )
    if _adapts_tied_weights(model.get_base_model()):
        raise InputError(
            "An adapter on the embeddings or the head cannot be merged, as this model ties the "
            "two. Remove them from peft.target_modules, or set rollout.sampler=local."
        )


def check_layers_merge(model: PreTrainedModel) -> None:
    """Merge a copy of one adapted layer of each kind, so that no run ends in a failed export."""
    kinds = {
        (type(layer), type(layer.base_layer), name.rpartition(".")[2]): layer
        for name, layer in model.named_modules()
        if _is_adapted(layer)
    }
    for (_, _, name), layer in kinds.items():
        try:
            _merged_copy(layer, whole_tensor)
        except torch.OutOfMemoryError:
            # An export merges on the CPU.
            continue
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"peft: an adapter on {name} could not be exported, as it cannot be merged "
                f"({first_line(error)}). Train one whose target_modules leave it out."
            ) from error


def exported_tensors(model: PreTrainedModel) -> tuple[NamedTensors, bool | None]:
    """Return the tensors of a model's own checkpoint, with any adapter merged.

    The second value says whether a head that was tied still equals the embeddings, and is None if
    it never was. Only then is it left out.
    """
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    ends = (base.get_input_embeddings(), base.get_output_embeddings())
    is_tied = None
    if ends[1] is not None and _original(ends[0]).weight is _original(ends[1]).weight:
        embeddings, head = (dict(_walk(end, "", identity, True))["weight"] for end in ends)
        is_tied = torch.equal(embeddings, head)
    return _checkpoint_tensors(model, identity, with_tied_head=not is_tied, merge=True), is_tied


def merged_tensors(
    model: PreTrainedModel, *, whole: Whole = identity, with_tied_head: bool = True
) -> NamedTensors:
    """Yield every tensor under its checkpoint name. The model is left untouched.

    Args:
        model: A transformers model, with or without a peft adapter.
        whole: Gives the full tensor of a parameter that may be sharded. Parameters are read only
            through it, in an order that depends on nothing but the model's structure.
        with_tied_head: Also yield a head that is tied to the embeddings, which checkpoints omit.
    """
    check_mergeable(model)
    yield from _checkpoint_tensors(model, whole, with_tied_head, merge=True)


def base_tensors(model: PreTrainedModel, *, whole: Whole, with_tied_head: bool) -> NamedTensors:
    """Like `merged_tensors`, but without the adapter. A quantised base comes dequantised."""
    return _checkpoint_tensors(model, whole, with_tied_head, merge=False)


def _checkpoint_tensors(
    model: PreTrainedModel, whole: Whole, with_tied_head: bool, *, merge: bool
) -> NamedTensors:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    omitted = None if with_tied_head else _tied_head(base)
    tensors = (item for item in _walk(base, "", whole, merge) if item[0] != omitted)
    # What read a quantised checkpoint cannot be reversed, so the architecture's own is used.
    is_packed = getattr(getattr(base, "hf_quantizer", None), "pre_quantized", False)
    # A conversion may fuse several tensors, but only within a layer.
    for _, layer in groupby(tensors, key=lambda item: _layer_of(item[0])):
        with overridden([(base, "_weight_conversions", None)] * is_packed):
            reverted = revert_weight_conversion(base, dict(layer))
        yield from reverted.items()


def _adapts_tied_weights(model: PreTrainedModel) -> bool:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    if ends[1] is None:
        return False
    embeddings, head = map(_original, ends)
    return embeddings.weight is head.weight and (embeddings, head) != ends


def _original(module: Any) -> Any:
    """Return the layer inside any of peft's wrappers."""
    for key in ("token_adapter", "original_module", "base_layer"):
        if key in module._modules:
            return _original(module._modules[key])
    return module


def _tied_head(model: PreTrainedModel) -> str | None:
    head = model.get_output_embeddings()
    if head is None or _original(head).weight is not _original(model.get_input_embeddings()).weight:
        return None
    return next(f"{name}.weight" for name, module in model.named_modules() if module is head)


def _layer_of(name: str) -> str:
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else name.rpartition(".")[0]


def _is_adapted(module: nn.Module) -> bool:
    return hasattr(module, "base_layer")


def _walk(module: Any, prefix: str, whole: Whole, merge: bool) -> NamedTensors:
    if _is_adapted(module):
        if merge:
            yield from _walk(_merged_copy(module, whole), prefix, identity, merge)
        else:
            yield from _walk(module.base_layer, prefix, whole, merge)
        return
    if "token_adapter" in module._modules:
        yield from _walk(module.token_adapter, prefix, whole, merge)
        return
    if hasattr(module, "original_module"):
        # peft trains a full copy of such a module, beside the original.
        own = module.modules_to_save[module.active_adapters[0]] if merge else module.original_module
        yield from _walk(own, prefix, whole, merge)
        return
    for name, parameter in module.named_parameters(recurse=False):
        yield prefix + name, _read(parameter, whole)
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set:
            yield prefix + name, buffer
    for name, child in module.named_children():
        yield from _walk(child, f"{prefix}{name}.", whole, merge)


@torch.no_grad()
def _read(parameter: Tensor, whole: Whole) -> Tensor:
    tensor = whole(parameter)
    if (quantization := getattr(parameter, "quant_state", None)) is not None:
        from bitsandbytes.functional import dequantize_4bit

        tensor = dequantize_4bit(tensor.data, quantization)
    return tensor.detach()


@torch.no_grad()
def _merged_copy(layer: nn.Module, whole: Whole) -> nn.Module:
    """Merging in place and back would not restore the base, and so shift the reference too."""
    twin = _copy_in_float32(layer, whole)
    with torch.autocast(next(twin.parameters()).device.type, enabled=False):
        while _is_adapted(twin):
            if hasattr(twin.base_layer, "quant_state"):
                # peft would round the sum to 4 bits again, and with it most of the update away.
                for adapter in twin.active_adapters:
                    twin.base_layer.weight += twin.get_delta_weight(adapter)
            else:
                twin.merge()
            twin = twin.base_layer
    merged: nn.Module = twin
    return merged


def _copy_in_float32(module: nn.Module, whole: Whole) -> Any:
    """A deep copy would take along shards, and the hooks and state of whatever shards them."""
    twin = object.__new__(type(module))
    for key, value in vars(module).items():
        vars(twin)[key] = copy.copy(value) if type(value) in (list, dict, set) else value
    parameters: dict[str, nn.Parameter | None] = dict.fromkeys(module._parameters)
    for name, parameter in module.named_parameters(recurse=False):
        tensor = _read(parameter, whole)
        tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
        parameters[name] = nn.Parameter(tensor, requires_grad=False)
    children = {name: _copy_in_float32(child, whole) for name, child in module.named_children()}
    vars(twin).update(_parameters=parameters, _modules=children)
    return twin
