"""Reading and writing a model's safetensors files without holding all of them."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from thinkrl.models.loading.fingerprint import weight_files
from thinkrl.models.loading.quiet import without_bars
from thinkrl.models.patching import overridden
from thinkrl.utils.seeding import derive_seed

SHARD_BYTES = 2**30
_VALUES_AT_A_TIME = 2**22


def mapped_tensors(folder: Path) -> dict[str, Tensor]:
    """Return a saved model's tensors. They are views of its files, and take no memory."""
    return {n: t for path in sorted(weight_files(folder)) for n, t in load_file(path).items()}


def write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write tensors for `from_pretrained` as they come, holding one shard at a time."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(held, folder / f"{len(shards)}.shard", {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and sum(own.nbytes for own in held.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        # A copy, as safetensors refuses tensors that share their memory.
        held[name], total = tensor.to("cpu", copy=True).contiguous(), total + tensor.nbytes
    flush()
    files = [f"model-{n + 1:05d}-of-{len(shards):05d}.safetensors" for n in range(len(shards))]
    for number, file in enumerate(files):
        (folder / f"{number}.shard").rename(folder / (file if files[1:] else SAFE_WEIGHTS_NAME))
    if files[1:]:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index), encoding="utf-8")


def save_streamed(
    model: PreTrainedModel, tensors: Iterable[tuple[str, Tensor]], folder: Path, **changes: Any
) -> None:
    """Save a model with these unquantised tensors, and with `changes` to its config."""
    as_plain: list[Any] = [(model, "_hf_peft_config_loaded", False), (model, "hf_quantizer", None)]
    # A quantiser's conversions cannot be reversed, and these tensors have their names already.
    as_plain.append((model, "_weight_conversions", []))
    with overridden(as_plain), without_bars():
        model.save_pretrained(folder, state_dict={})
    for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME):
        (folder / name).unlink(missing_ok=True)
    write_weights(tensors, folder)
    edit_config(folder, **changes)


def edit_config(folder: Path, **changes: Any) -> None:
    """Change a saved config, also where it is nested. It then says nothing of quantisation."""

    def edited(values: dict[str, Any]) -> dict[str, Any]:
        kept = {k: v for k, v in values.items() if k not in ("quantization_config", "torch_dtype")}
        nested = {
            k: edited(v) for k, v in kept.items() if k.endswith("_config") and isinstance(v, dict)
        }
        return kept | nested | {key: value for key, value in changes.items() if key in values}

    values = edited(json.loads((folder / CONFIG_NAME).read_bytes())) | changes
    (folder / CONFIG_NAME).write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def round_without_bias(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round each value up or down by chance, so that its expectation is the value itself.

    Most of what RL changes in a weight is below half a step of bfloat16. Rounding to the nearest
    would return such a weight to the base's value, and so undo the training. The chances follow
    from the values, so equal tensors stay equal, and an export repeats.
    """
    result = values.to(dtype, copy=True)
    if dtype.itemsize >= values.dtype.itemsize:
        return result
    exact, flat = values.flatten(), result.view(-1)
    seeded = torch.Generator().manual_seed(derive_seed(exact[:64].tolist()))
    for own, nearest in zip(
        exact.split(_VALUES_AT_A_TIME), flat.split(_VALUES_AT_A_TIME), strict=True
    ):
        error = own - nearest
        other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
        is_moved = torch.rand(len(own), generator=seeded) < error / (other.float() - nearest)
        nearest.copy_(torch.where(is_moved, other, nearest))
    return result
