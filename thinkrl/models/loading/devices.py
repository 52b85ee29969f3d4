"""Where a model runs, in what precision, and where a device map has put its layers."""

from collections.abc import Mapping
from contextvars import ContextVar

import torch
from torch import nn

from thinkrl.utils.accelerator import accelerator_of
from thinkrl.utils.errors import InputError, first_line

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_OFFLOAD_PLACES = ("cpu", "disk")

auto_device: ContextVar[str | None] = ContextVar("auto_device", default=None)
"""While it is set, it is what `auto` means."""


def choose_device(name: str) -> torch.device:
    """Resolve `model.device`."""
    if name == "auto":
        return torch.device(auto_device.get() or ("cuda" if torch.cuda.is_available() else "cpu"))
    return _open_device(name, "model.device", "Use auto or cpu.")


def main_device(device_map: Mapping[str, int | str]) -> torch.device:
    """Check a map's devices, and return its first GPU, or else the CPU."""
    fix = "Use a GPU's number, cpu or disk."
    devices = [_open_device(n, "device_map", fix) for n in device_map.values() if n != "disk"]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _open_device(name: int | str, key: str, fix: str) -> torch.device:
    try:
        # Statistics are taken in float64, which Apple's MPS lacks.
        return torch.empty(0, dtype=torch.float64, device=name).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"{key}: '{name}' cannot be used ({first_line(error)}). {fix}") from error


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Resolve `model.dtype`. Most CPUs emulate bfloat16, at a tenth of float32's speed."""
    if name != "auto":
        return _DTYPES[name]
    if (card := accelerator_of(device)) is None:
        return torch.float32
    return torch.bfloat16 if card.has_bfloat16 else torch.float16


def is_spread(model: nn.Module) -> bool:
    """Whether the model is on several devices, or any of it is on the disk."""
    places = set(_places(model))
    return len(places) > 1 or "disk" in places


def is_offloaded(model: nn.Module) -> bool:
    """Whether some weights wait on the CPU or the disk, and are fetched for each forward pass."""
    return is_spread(model) and any(place in _OFFLOAD_PLACES for place in _places(model))


def input_device(model: nn.Module) -> torch.device:
    """Return the device for the model's inputs, which offloaded weights would not tell."""
    if not is_spread(model):
        return next(model.parameters()).device
    # As in accelerate, offloaded layers run on the first GPU of the map, or else on the CPU.
    return torch.device(next((p for p in _places(model) if p not in _OFFLOAD_PLACES), "cpu"))


def _places(model: nn.Module) -> list[int | str]:
    return list((getattr(model, "hf_device_map", None) or {}).values())
