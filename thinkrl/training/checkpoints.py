"""Checkpoints: tensors as safetensors and the rest as JSON, written whole or not at all.

Each tensor is stored whole, in the file of one rank. So every rank writes a share, and a
checkpoint does not depend on how many ranks there were, or on how they sharded the weights.
"""

import json
import re
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.files import atomic_folder, flush_to_disk
from thinkrl.utils.logging import logger
from thinkrl.utils.ranks import ALONE, Ranks

FORMAT_VERSION = 1
STATE_FILE, _INDEX_FILE = "state.json", "tensors.safetensors.index.json"
DAMAGE = (OSError, KeyError, json.JSONDecodeError, SafetensorError)
_TENSOR_MARK = "$tensor"


class Checkpoints:
    """The `checkpoints/` of a run, one `step-N/` each. Every rank must make the same calls.

    Args:
        folder: Where they are.
        keep: How many of the newest to keep.
        ranks: The processes, which share the folder.
    """

    def __init__(self, folder: Path, keep: int, ranks: Ranks = ALONE) -> None:
        self._folder = folder
        self._keep = keep
        self._ranks = ranks

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        """Write a state, then remove the oldest checkpoints.

        Args:
            step: The steps that are done.
            state: Nested dicts of JSON values, tensors, and functions that gather a tensor.
        """
        shards, phase = _Shards(self._ranks), "writing a checkpoint"
        outline = {"format_version": FORMAT_VERSION, "state": shards.take_tensors(state)}
        with ExitStack() as staging:
            target = atomic_folder(self._folder / f"step-{step:06d}")
            folder = self._ranks.on_main(lambda: staging.enter_context(target), phase)
            self._ranks.on_each(lambda: shards.write_own(folder), phase)

            def finish() -> None:
                (folder / _INDEX_FILE).write_text(json.dumps(shards.index()), encoding="utf-8")
                (folder / STATE_FILE).write_text(json.dumps(outline), encoding="utf-8")
                staging.close()
                # Any beyond this step are damaged ones that a resumed run has passed over.
                up_to_here = [path for saved, path in self._by_step().items() if saved <= step]
                for path in up_to_here[: -self._keep]:
                    shutil.rmtree(path)

            self._ranks.on_main(finish, phase)

    def load_latest(self) -> dict[str, Any] | None:
        """Return the state in the newest checkpoint that can be read, or None if there are none."""
        path = self._ranks.on_main(self.find_latest, "reading a checkpoint")
        return None if path is None else load_checkpoint(path)

    def find_latest(self) -> Path | None:
        """Return the folder of that checkpoint."""
        paths = list(self._by_step().values())
        for path in reversed(paths):
            try:
                load_checkpoint(path)
                return path
            except DAMAGE as error:
                logger.warning(f"The checkpoint {path} is damaged: {first_line(error)}")
        if paths:
            raise InputError(
                f"No checkpoint in {self._folder} can be read. Restore one from a backup, "
                "or start again with another train.output_dir."
            )
        return None

    def _by_step(self) -> dict[int, Path]:
        matches = ((re.fullmatch(r"step-(\d+)", p.name), p) for p in self._folder.glob("step-*"))
        return dict(sorted((int(match[1]), path) for match, path in matches if match))


def load_checkpoint(folder: Path) -> dict[str, Any]:
    """Return a checkpoint's state. Its tensors are mapped, and read only where they are used."""
    outline = _read_json(folder / STATE_FILE)
    if outline["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a newer release. Upgrade ThinkRL.")
    tensors: dict[str, Tensor] = {}
    for name in set(_read_json(folder / _INDEX_FILE)["weight_map"].values()):
        tensors |= load_file(folder / Path(name).name)
    state: dict[str, Any] = _restore_tensors(outline["state"], tensors)
    return state


class _Shards:
    """Deals the tensors of a state out to the ranks, each to the one that has the fewest bytes."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._sizes = [0] * ranks.count
        self._owners: dict[str, int] = {}
        self._own: dict[str, Tensor] = {}

    def take_tensors(self, node: Any, path: str = "") -> Any:
        if isinstance(node, Mapping):
            return {key: self.take_tensors(value, f"{path}/{key}") for key, value in node.items()}
        is_gathered = callable(node)
        tensor = node() if is_gathered else node
        if not isinstance(tensor, Tensor):
            return node
        self._owners[path] = owner = self._sizes.index(min(self._sizes))
        self._sizes[owner] += tensor.nbytes
        if owner == self._ranks.index:
            self._own[path] = (tensor.cpu() if is_gathered else tensor).detach().contiguous()
        return {_TENSOR_MARK: path}

    def write_own(self, folder: Path) -> None:
        path = folder / self._file_of(self._ranks.index)
        save_file(self._own, path)
        flush_to_disk(path)

    def index(self) -> dict[str, Any]:
        files = {name: self._file_of(owner) for name, owner in self._owners.items()}
        return {"metadata": {"total_size": sum(self._sizes)}, "weight_map": files}

    def _file_of(self, rank: int) -> str:
        return f"tensors-{rank + 1:05d}-of-{self._ranks.count:05d}.safetensors"


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes().decode(errors="replace"))


def _restore_tensors(node: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(node, dict):
        return node
    if _TENSOR_MARK in node:
        return tensors[node[_TENSOR_MARK]]
    return {key: _restore_tensors(value, tensors) for key, value in node.items()}
