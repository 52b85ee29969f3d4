"""Telling one saved model from another, without reading all of a large one."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from thinkrl.utils.digests import READ_BUDGET, digest_of, digest_of_span

_WEIGHTS = ("model.safetensors", "adapter_model.safetensors")
_INDEX = "model.safetensors.index.json"
_LENGTH_BYTES = 8


def local_folder(location: str, revision: str | None = None) -> Path | None:
    """Return the folder of a model, or what has been downloaded of a hub id. Nothing is fetched."""
    try:
        if (folder := Path(location).expanduser()).is_dir():
            return folder
        config = try_to_load_from_cache(location, "config.json", revision=revision)
    except (OSError, ValueError, RuntimeError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def weights_fingerprint(folder: Path | None) -> str | None:
    """Hash every tensor's name, type, shape and bytes, or return None if they cannot be read.

    The tensors of a large model share a budget of bytes. Training changes a tensor throughout, so
    a sample of each tells models apart. How they are divided among files does not matter.
    """
    if folder is None:
        return None
    try:
        headers = {path: _read_header(path) for path in weight_files(folder)}
        spans = [e["data_offsets"] for _, tensors in headers.values() for e in tensors.values()]
        sizes = [stop - start for start, stop in spans]
        budget = READ_BUDGET if sum(sizes) <= READ_BUDGET else READ_BUDGET // len(sizes)
        digests = []
        for path, (data_start, tensors) in headers.items():
            with path.open("rb") as file:
                for name, entry in tensors.items():
                    start, stop = entry["data_offsets"]
                    content = digest_of_span(file, data_start + start, stop - start, budget)
                    digests.append((name, entry["dtype"], entry["shape"], content))
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return digest_of(sorted(digests)) if digests else None


def weight_files(folder: Path) -> list[Path]:
    """Return the safetensors files of a saved model or adapter."""
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return [folder / name]
    if (folder / _INDEX).is_file():
        shards = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
        return [folder / name for name in set(shards)]
    return list(folder.glob("*.safetensors"))


def _read_header(path: Path) -> tuple[int, dict[str, Any]]:
    """Return where a safetensors file's data begins, and the entry of each tensor."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        tensors = dict(json.loads(file.read(min(length, READ_BUDGET))))
    tensors.pop("__metadata__", None)
    return _LENGTH_BYTES + length, tensors
