"""Writing a sharded model for `from_pretrained`, with each rank holding only a share of it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from thinkrl.engine.base import Engine
from thinkrl.models.patching import overridden
from thinkrl.peft.merging import merged_tensors


class ModelFiles:
    """This rank's share of a model's tensors, in the host's memory. All ranks make one together.

    Each tensor is gathered on its own, and goes to the rank that has the fewest bytes so far.
    """

    def __init__(self, model: PreTrainedModel, engine: Engine) -> None:
        self._ranks = ranks = engine.ranks
        self._sizes = [0] * ranks.count
        self._files: dict[str, str] = {}
        self._own: dict[str, Tensor] = {}
        for name, tensor in merged_tensors(model, whole=engine.whole, with_tied_head=False):
            owner = self._sizes.index(min(self._sizes))
            self._sizes[owner] += tensor.nbytes
            self._files[name] = self._file_of(owner)
            if owner == ranks.index:
                self._own[name] = tensor.to("cpu", copy=True).contiguous()

    def write_own(self, folder: Path) -> None:
        """Write this rank's file, and let go of its tensors."""
        if self._own:
            save_file(self._own, folder / self._file_of(self._ranks.index), {"format": "pt"})
        self._own.clear()

    @contextmanager
    def in_place_of(self, model: PreTrainedModel) -> Iterator[None]:
        """Have a model without weights write the index of these files when it is saved."""
        save = model.save_pretrained

        def save_index(folder: str, **options: Any) -> None:
            save(folder, state_dict={}, **options)
            Path(folder, SAFE_WEIGHTS_NAME).unlink(missing_ok=True)
            index = {"metadata": {"total_size": sum(self._sizes)}, "weight_map": self._files}
            Path(folder, SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index), encoding="utf-8")

        with overridden([(model, "save_pretrained", save_index)]):
            yield

    def _file_of(self, rank: int) -> str:
        # transformers deletes files that are named like its own shards, if it did not write them.
        return f"model-rank-{rank + 1}-of-{self._ranks.count}.safetensors"
