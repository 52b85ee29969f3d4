"""Choosing where a model runs, and in what precision."""

from collections.abc import Mapping

import torch

from thinkrl.utils.errors import InputError, first_line

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(name: str) -> torch.device:
    """Resolve `model.device`."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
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
    if device.type != "cuda":
        return torch.float32
    is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_native else torch.float16
