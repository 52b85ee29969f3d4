"""Checkpoints: tensors as safetensors and the rest as JSON, written whole or not at all."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.files import atomic_folder
from thinkrl.utils.logging import logger

FORMAT_VERSION = 1
_TENSOR_MARK = "$tensor"


class Checkpoints:
    """The `checkpoints/` of a run, one `step-N/` each.

    Args:
        folder: Where they are.
        keep: How many of the newest to keep.
    """

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder = folder
        self._keep = keep

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        """Write nested dicts of tensors and JSON values, then remove the oldest checkpoints."""
        tensors: dict[str, Tensor] = {}
        outline = {"format_version": FORMAT_VERSION, "state": _take_tensors(state, "", tensors)}
        with atomic_folder(self._folder / f"step-{step:06d}") as folder:
            save_file(tensors, folder / "tensors.safetensors")
            (folder / "state.json").write_text(json.dumps(outline), encoding="utf-8")
        # Any beyond this step are damaged ones that a resumed run has passed over.
        up_to_here = [path for saved, path in self._by_step().items() if saved <= step]
        for path in up_to_here[: -self._keep]:
            shutil.rmtree(path)

    def load_latest(self) -> dict[str, Any] | None:
        """Return the state in the newest checkpoint that can be read, or None if there are none."""
        paths = list(self._by_step().values())
        for path in reversed(paths):
            try:
                return _load(path)
            except (OSError, KeyError, json.JSONDecodeError, SafetensorError) as error:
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


def _load(folder: Path) -> dict[str, Any]:
    outline = json.loads((folder / "state.json").read_bytes().decode(errors="replace"))
    if outline["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a newer release. Upgrade ThinkRL.")
    tensors = load_file(folder / "tensors.safetensors")
    state: dict[str, Any] = _restore_tensors(outline["state"], tensors)
    return state


def _take_tensors(node: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(node, Tensor):
        tensors[path] = node.detach().contiguous()
        return {_TENSOR_MARK: path}
    if isinstance(node, Mapping):
        return {key: _take_tensors(value, f"{path}/{key}", tensors) for key, value in node.items()}
    return node


def _restore_tensors(node: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(node, dict):
        return node
    if _TENSOR_MARK in node:
        return tensors[node[_TENSOR_MARK]]
    return {key: _restore_tensors(value, tensors) for key, value in node.items()}
