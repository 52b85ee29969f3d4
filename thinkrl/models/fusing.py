"""Running a model's RMS norms as torch's single kernel, where transformers launches seven."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

_is_plain_by_class: dict[type, bool] = {}


def fused_norms(model: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    """Return a forward pass for each norm that `torch.nn.functional.rms_norm` reproduces."""
    return {norm: partial(_normalise, norm) for norm in model.modules() if _is_plain_norm(norm)}


def _normalise(norm: nn.Module, hidden: Tensor) -> Tensor:
    weight: Tensor = norm.weight  # type: ignore[assignment]
    if hidden.dtype != weight.dtype:
        return type(norm).forward(norm, hidden)  # type: ignore[no-any-return]
    return nn.functional.rms_norm(hidden, weight.shape, weight, vars(norm)["variance_epsilon"])


def _is_plain_norm(module: nn.Module) -> bool:
    kind = type(module)
    if not kind.__name__.endswith("RMSNorm") or "forward" in vars(module):
        return False
    if kind not in _is_plain_by_class:
        _is_plain_by_class[kind] = _computes_a_plain_norm(kind)
    return _is_plain_by_class[kind]


@torch.no_grad()
def _computes_a_plain_norm(kind: type[nn.Module]) -> bool:
    """Some classes of that name add 1 to the weight, or take a gate."""
    hidden = torch.linspace(-1, 2, 24, device="cpu").view(3, 8)
    try:
        with torch.device("cpu"):
            norm = kind(8, eps=0.1)
        norm.get_parameter("weight").copy_(hidden[0])
        return torch.allclose(norm(hidden), _normalise(norm, hidden), atol=1e-6)
    except (TypeError, AttributeError, KeyError, RuntimeError):
        return False
