"""A weight transfer engine for vLLM that receives over gloo, and so needs no GPU."""

import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.model_executor.model_loader import reload

# A trainer that dies closes its sockets, which ends a wait at once. This is for one that freezes.
_TIMEOUT = timedelta(seconds=300)
# vLLM wrapped its layerwise reloading in these two after 0.32.
_HAS_LIFECYCLE = hasattr(reload, "start_reload")


@dataclass
class Meeting:
    """Where the trainer listens, in the terms of vLLM's NCCL engine."""

    master_address: str
    master_port: int
    rank_offset: int
    world_size: int


@dataclass
class Bucket:
    """The tensors that the trainer is about to broadcast."""

    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]


class GlooEngine(WeightTransferEngine):  # type: ignore[misc]
    """The worker's end of `GlooBridge`."""

    init_info_cls = Meeting
    update_info_cls = Bucket
    _group: Any = None

    def init_transfer_engine(self, init_info: Meeting) -> None:
        """Join a trainer's group, in place of any earlier one."""
        self.shutdown()
        parallel, size = self.parallel_config, init_info.world_size
        rank = parallel.data_parallel_index * parallel.world_size + parallel.rank
        trainer = (init_info.master_address, init_info.master_port)
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
            route.connect(trainer)
            own_address = route.getsockname()[0]
        store = dist.TCPStore(  # type: ignore[attr-defined]
            *trainer, size, False, _TIMEOUT, use_libuv=False
        )
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=own_address)], _TIMEOUT
        self._group = gloo(store, init_info.rank_offset + rank, size, options)

    def start_weight_update(self) -> None:
        """Make the model ready for tensors in the checkpoint's layout."""
        (reload.start_reload if _HAS_LIFECYCLE else reload.initialize_layerwise_reload)(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Load one bucket. The inherited method needs an accelerator."""
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def receive_weights(self, update_info: Bucket) -> None:
        """Receive the whole bucket first, so that a refused tensor leaves no sender waiting."""
        tensors = [
            torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            for dtype, shape in zip(update_info.dtype_names, update_info.shapes, strict=True)
        ]
        for tensor in tensors:
            self._group.broadcast(tensor, 0).wait()
        on_device = [tensor.to(self.device) for tensor in tensors]
        self.model.load_weights(list(zip(update_info.names, on_device, strict=True)))

    def finish_weight_update(self) -> None:
        """Bring the weights into the layout of the server's kernels."""
        if _HAS_LIFECYCLE:
            reload.finish_reload(self.model, self.model_config, self.device)
        else:
            reload.finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self) -> None:
        """Leave the group."""
        self._group = None


class WorkerExtension:
    """Adds nothing. Naming it makes each worker import this module."""


WeightTransferEngineFactory.register_engine("gloo", GlooEngine)
