"""The files of one checkpoint: tensors as safetensors, the rest as JSON, and their checksums.

Each tensor is stored whole, in the file of one rank. So every rank writes a share, and a
checkpoint does not depend on how many ranks there were, or on how they sharded the weights.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from thinkrl.engine.ranks import Ranks
from thinkrl.utils.errors import InputError
from thinkrl.utils.files import flush_to_disk
from thinkrl.utils.host_memory import free_host_memory, ranks_on_this_node

FORMAT_VERSION = 1
STATE_FILE = "state.json"
_INDEX_FILE, _CHECKSUMS_FILE = "tensors.safetensors.index.json", "checksums.json"
_TENSOR_MARK = "$tensor"
_CHUNK_BYTES = 2**24


class ChecksumError(Exception):
    """A file is not what was written."""


DAMAGE = (OSError, KeyError, json.JSONDecodeError, SafetensorError, ChecksumError)


class Snapshot:
    """This rank's share of a state, in the host's memory. Every rank must make one together.

    Each tensor goes to the rank that has the fewest bytes so far.

    Args:
        state: Nested dicts of JSON values and tensors, and of functions that return one.
        ranks: The processes.
    """

    def __init__(self, state: Mapping[str, Any], ranks: Ranks) -> None:
        self._ranks = ranks
        self._sizes = [0] * ranks.count
        self._owners: dict[str, int] = {}
        self._copied: dict[str, Tensor] = {}
        self._borrowed: dict[str, Tensor] = {}
        self._outline = json.dumps({"format_version": FORMAT_VERSION, "state": self._take(state)})

    def detach(self) -> bool:
        """Copy the tensors that training would change, and return whether there was room to."""
        if not has_room_for(sum(tensor.nbytes for tensor in self._borrowed.values())):
            return False
        self._copied |= {name: tensor.clone() for name, tensor in self._borrowed.items()}
        self._borrowed.clear()
        return True

    def write_own(self, folder: Path) -> str:
        """Write this rank's file, let go of its tensors, and return its checksum."""
        path = folder / self._file_of(self._ranks.index)
        try:
            save_file(self._copied | self._borrowed, path)
        finally:
            self._copied.clear()
        flush_to_disk(path)
        return _checksum(path)

    def write_shared(self, folder: Path, checksums: Sequence[str]) -> None:
        """Write the files that one rank writes for all, given what each `write_own` returned."""
        files = {name: self._file_of(owner) for name, owner in self._owners.items()}
        index = {"metadata": {"total_size": sum(self._sizes)}, "weight_map": files}
        by_file = {self._file_of(rank): checksum for rank, checksum in enumerate(checksums)}
        for name, text in ((_INDEX_FILE, json.dumps(index)), (STATE_FILE, self._outline)):
            (folder / name).write_text(text, encoding="utf-8")
            by_file[name] = _checksum(folder / name)
        (folder / _CHECKSUMS_FILE).write_text(json.dumps(by_file), encoding="utf-8")

    def _take(self, node: Any, path: str = "") -> Any:
        if isinstance(node, Mapping):
            return {key: self._take(value, f"{path}/{key}") for key, value in node.items()}
        value = node() if callable(node) else node
        if not isinstance(value, Tensor):
            return value
        self._owners[path] = owner = self._sizes.index(min(self._sizes))
        self._sizes[owner] += value.nbytes
        if owner == self._ranks.index:
            # A gathered tensor has to be held, and one on a GPU to be moved, for any write.
            if callable(node) or not value.is_cpu:
                self._copied[path] = value.detach().to("cpu", copy=True).contiguous()
            else:
                self._borrowed[path] = value.detach().contiguous()
        return {_TENSOR_MARK: path}

    def _file_of(self, rank: int) -> str:
        return f"tensors-{rank + 1:05d}-of-{self._ranks.count:05d}.safetensors"


def has_room_for(num_bytes: int) -> bool:
    """Return whether that much for each rank of this node is at most half of its free memory."""
    return ranks_on_this_node() * num_bytes <= free_host_memory() / 2


def verify_checkpoint(folder: Path) -> None:
    """Read all of a checkpoint, and raise one of `DAMAGE` unless it is what was written."""
    stored = _read_json(folder / _CHECKSUMS_FILE)

    def verify(name: str) -> None:
        if not isinstance(stored, dict) or stored.get(name) != _checksum(folder / name):
            raise ChecksumError(f"{name} does not match its checksum")

    verify(STATE_FILE)
    if _read_json(folder / STATE_FILE)["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a newer release. Upgrade ThinkRL.")
    verify(_INDEX_FILE)
    with ThreadPoolExecutor() as threads:
        list(threads.map(verify, _tensor_files(folder)))


def load_checkpoint(folder: Path, *, is_verified: bool = False) -> dict[str, Any]:
    """Return a checkpoint's state. Its tensors are mapped, and so take no memory until used."""
    if not is_verified:
        verify_checkpoint(folder)
    tensors: dict[str, Tensor] = {}
    for name in _tensor_files(folder):
        tensors |= load_file(folder / name)
    state: dict[str, Any] = _restore_tensors(_read_json(folder / STATE_FILE)["state"], tensors)
    return state


def _checksum(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            value = zlib.crc32(chunk, value)
    return f"crc32:{value:08x}"


def _tensor_files(folder: Path) -> set[str]:
    return {Path(name).name for name in _read_json(folder / _INDEX_FILE)["weight_map"].values()}


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes().decode(errors="replace"))


def _restore_tensors(node: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(node, dict):
        return node
    if _TENSOR_MARK in node:
        return tensors[node[_TENSOR_MARK]]
    return {key: _restore_tensors(value, tensors) for key, value in node.items()}
