"""Handing a vLLM server a LoRA adapter, which it reads from a folder."""

import json
import shutil
import tempfile
from pathlib import Path

from safetensors.torch import save_file

from thinkrl.integration.vllm.connection import LOAD_ADAPTER, UNLOAD_ADAPTER, Connection
from thinkrl.peft.lora_factors import Factors, rank_of
from thinkrl.utils.errors import ThinkRLError
from thinkrl.utils.files import explaining_writes

ADAPTER_NAME = "thinkrl-policy"
"""One name for all versions, so that completions in flight go on with the newest."""

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""What `--max-lora-rank` takes."""


class AdapterError(ThinkRLError):
    """The server cannot sample with the adapter, though it may with merged weights."""


class AdapterLoader:
    """Writes adapters, has the server load them, and keeps only the last one's files.

    Args:
        connection: The server.
        scratch: Where to write. By default, the system's temporary folder.
    """

    def __init__(self, connection: Connection, scratch: Path | None) -> None:
        self._connection, self._scratch = connection, scratch
        self._folder: Path | None = None

    def write(self, factors: Factors) -> None:
        """Write the next adapter, at a new path: vLLM's prefix cache tells them apart by it."""
        self.remove_files()
        with explaining_writes(self._scratch or Path(tempfile.gettempdir())):
            self._folder = Path(tempfile.mkdtemp(prefix="thinkrl-adapter-", dir=self._scratch))
            tensors = {
                f"base_model.model.{layer}.lora_{letter}.weight": factor.contiguous()
                for layer, pair in factors.items()
                for letter, factor in zip("AB", pair, strict=True)
            }
            save_file(tensors, self._folder / "adapter_model.safetensors")
            rank, targets = rank_of(factors), {layer.rpartition(".")[2] for layer in factors}
            # The factors are scaled already, and alpha / r is 1.
            config = {"r": rank, "lora_alpha": rank, "target_modules": sorted(targets)}
            (self._folder / "adapter_config.json").write_text(json.dumps(config))

    def load(self) -> None:
        """Have the server replace its adapter by the one that was written last."""
        body = {"lora_name": ADAPTER_NAME, "lora_path": str(self._folder), "load_inplace": True}
        self._connection.call(f"POST {LOAD_ADAPTER}", "loading the adapter", body)

    def unload(self, timeout: float) -> None:
        """Have the server forget the adapter, whose files are about to go."""
        body = {"lora_name": ADAPTER_NAME}
        route = f"POST {UNLOAD_ADAPTER}"
        self._connection.call(route, "unloading the adapter", body, timeout=timeout)

    def remove_files(self) -> None:
        """Remove what was written."""
        folder, self._folder = self._folder, None
        if folder is not None:
            shutil.rmtree(folder, ignore_errors=True)
