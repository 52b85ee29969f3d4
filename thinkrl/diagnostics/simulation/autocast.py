"""CUDA's rules of autocast, for the simulated device, which torch would leave without any."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload
from torch.library import Library, fallthrough_kernel

from thinkrl.diagnostics.simulation.arguments import map_values
from thinkrl.diagnostics.simulation.storages import NAME
from thinkrl.utils.tensors import tensors_in

# From "CUDA Op-Specific Behavior" in torch's documentation: the operators that models use.
_TO_HALF = (
    "addbmm addmm addmv baddbmm bmm conv1d conv2d conv3d convolution einsum linear matmul mm mv "
    "scaled_dot_product_attention"
)
_TO_FLOAT32 = (
    "binary_cross_entropy_with_logits cosine_similarity exp expm1 group_norm kl_div layer_norm log "
    "log1p log2 logsumexp mse_loss nll_loss pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor "
    "reciprocal rms_norm rsqrt softplus"
)
_TO_FLOAT32_BY_DEFAULT = (
    "cumprod cumsum linalg_vector_norm log_softmax.int prod prod.dim_int softmax.int sum "
    "sum.dim_IntList"
)
_TO_WIDEST = "addcdiv addcmul dot index_put scatter_add tensordot"

_KEY = "AutocastPrivateUse1"
_cast_weights: dict[Tensor, Tensor] = {}


def register_autocast(aten: Library, every_operator: Library) -> None:
    """Add the rules to these libraries."""
    every_operator.fallback(fallthrough_kernel, _KEY)
    for names, rule in (
        (_TO_HALF, _in_half_precision),
        (_TO_FLOAT32, _in_float32),
        (_TO_FLOAT32_BY_DEFAULT, _in_float32_by_default),
        (_TO_WIDEST, _in_widest),
    ):
        for name in names.split():
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            aten.impl(operator, partial(_below_autocast, rule, operator), _KEY)
    # The outermost autocast block calls it as it ends.
    torch.clear_autocast_cache = partial(_clear_caches, torch.clear_autocast_cache)


def _clear_caches(clear_own: Callable[[], None]) -> None:
    clear_own()
    _cast_weights.clear()


def _below_autocast(rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    key = DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(key)):
        return rule(*args, **kwargs)


def _in_half_precision(operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return operator(*map_values(partial(_cast, torch.get_autocast_dtype(NAME)), args), **kwargs)


def _in_float32(operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return operator(*map_values(partial(_cast, torch.float32), args), **kwargs)


def _in_float32_by_default(operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
    has_dtype = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    if has_dtype or not _is_eligible(args[0]):
        return operator(*args, **kwargs)
    return operator(*args, **kwargs, dtype=torch.float32)


def _in_widest(operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
    if any(_is_eligible(tensor) and tensor.dtype == torch.float32 for tensor in tensors_in(args)):
        return _in_float32(operator, *args, **kwargs)
    return operator(*args, **kwargs)


def _is_eligible(value: Any) -> bool:
    is_on_card = isinstance(value, Tensor) and value.device.type == NAME
    return is_on_card and value.is_floating_point() and value.dtype != torch.float64


def _cast(dtype: torch.dtype, value: Any) -> Any:
    if not _is_eligible(value) or value.dtype == dtype:
        return value
    is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf
    if not (is_weight and not value._is_view() and torch.is_autocast_cache_enabled()):
        return value.to(dtype)
    if value not in _cast_weights:
        _cast_weights[value] = value.to(dtype)
    return _cast_weights[value]
