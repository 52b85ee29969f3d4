"""Models that a device map has spread over GPUs, the CPU and the disk."""

import torch
from torch import nn

_OFFLOAD_PLACES = ("cpu", "disk")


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
