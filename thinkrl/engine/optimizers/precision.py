"""Which weights `optimizer.weights: bfloat16` applies to, and putting them in that precision."""

import re
from collections.abc import Iterable

import torch
from torch import nn

from thinkrl.engine.config import OptimizerChoice
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.utils.errors import InputError


def check_precision(choice: OptimizerChoice, compute_dtype: torch.dtype, is_adapted: bool) -> None:
    """Refuse bfloat16 weights where they would save nothing, or could not be computed with."""
    if choice.weights != "bfloat16":
        return
    if is_adapted:
        raise InputError(
            "optimizer.weights has no effect under an adapter, whose few weights stay in float32 "
            "over a base in model.dtype. Remove it."
        )
    if compute_dtype not in (torch.bfloat16, torch.float32):
        raise InputError(
            f"optimizer.weights is bfloat16, but the model computes in "
            f"{str(compute_dtype).removeprefix('torch.')}. Remove the key, or set model.dtype to "
            "bfloat16 if the device has it."
        )


def set_precision(choice: OptimizerChoice, modules: Iterable[nn.Module]) -> None:
    """Round the modules' weights to bfloat16 in place, if the section asks for that."""
    if choice.weights != "bfloat16":
        return
    for policy in (module for module in modules if isinstance(module, TransformerPolicy)):
        check_precision(choice, policy.precision, policy.is_adapted)
        dtype = choice.storage_dtype(policy.precision)
        for weight in _narrow_weights(policy):
            weight.data = weight.data.bfloat16().to(dtype)
        if policy.head_kind == "scalar":
            policy.transformer.score.float()


def rounded_weights(choice: OptimizerChoice, modules: Iterable[nn.Module]) -> set[nn.Parameter]:
    """Return the weights whose values must stay those of bfloat16, after `set_precision`."""
    rounded: set[nn.Parameter] = set()
    for module in modules if choice.weights == "bfloat16" else ():
        rounded.update(weight for weight in module.parameters() if weight.dtype == torch.bfloat16)
        if isinstance(module, TransformerPolicy):
            rounded.update(_narrow_weights(module))
    return rounded


def _narrow_weights(policy: TransformerPolicy) -> list[nn.Parameter]:
    """Leave out a scalar head, and what transformers too would keep in float32."""
    kept = [*(getattr(policy.model, "_keep_in_fp32_modules_strict", None) or ()), r"^score\."]
    return [
        weight
        for name, weight in policy.model.named_parameters()
        if weight.is_floating_point() and not any(re.search(pattern, name) for pattern in kept)
    ]
