"""The transports that carry weights to vLLM's workers, apart from any group of the trainer's."""

import socket
from collections.abc import Mapping, Sequence
from datetime import timedelta
from operator import itemgetter
from typing import Any, ClassVar, Protocol
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor

from thinkrl.integration.vllm.config import VLLMConfig
from thinkrl.integration.vllm.info import ServerInfo
from thinkrl.utils.errors import InputError
from thinkrl.utils.imports import require_extra


class Bridge(Protocol):
    """A group in which the trainer is rank 0. `join` and `send` block, on any thread.

    Attributes:
        options: What the workers must be told of the protocol when they join.
    """

    options: ClassVar[Mapping[str, Any]]

    def join(self, listener: socket.socket, world_size: int, timeout: float) -> None:
        """Meet the workers on `listener`, which the bridge takes over."""

    def stage(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the tensors ready to send. Call it on the thread that computed them."""

    def send(self, tensors: Sequence[Tensor]) -> None:
        """Broadcast staged tensors, in order."""

    def close(self) -> None:
        """Leave the group."""


class NCCLBridge:
    """A `Bridge` from GPU to GPU, to the transfer engine that vLLM ships.

    Args:
        url: The server.
        server_gpus: The UUIDs of the workers' GPUs.
    """

    # Unpacked, vLLM makes a broadcast and a call of load_weights for every single tensor.
    options: ClassVar[Mapping[str, Any]] = {"packed": True}

    def __init__(self, url: str, server_gpus: Sequence[str]) -> None:
        if not torch.cuda.is_available():
            raise InputError(
                f"The vLLM server at {url} takes weights over NCCL, but the trainer has no GPU. "
                "Start the server with: thinkrl serve MODEL --transport gloo"
            )
        self._device = torch.device("cuda", torch.cuda.current_device())
        if str(torch.cuda.get_device_properties(self._device).uuid) in server_gpus:
            raise InputError(
                f"The vLLM server at {url} runs on the trainer's own GPU ({self._device}), and "
                "NCCL cannot connect two processes on one GPU. Give each its own with "
                "CUDA_VISIBLE_DEVICES. To share this one, stop the server and set "
                "rollout.vllm.colocate=true."
            )
        require_extra("vllm", extra="vllm")
        self._communicator: Any = None

    def join(self, listener: socket.socket, world_size: int, timeout: float) -> None:
        from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
        from vllm.distributed.utils import StatelessProcessGroup

        torch.cuda.set_device(self._device)
        host, port = listener.getsockname()[:2]
        group = StatelessProcessGroup.create(
            host, port, 0, world_size, store_timeout=max(1, int(timeout)), listen_socket=listener
        )
        communicator = PyNcclCommunicator(group, device=self._device)
        if communicator.disabled:
            # Its broadcasts would do nothing, and raise nothing.
            raise InputError(
                "vLLM could not load NCCL in the trainer. Unset VLLM_DISABLE_PYNCCL, or start the "
                "server with --transport gloo."
            )
        self._communicator = communicator

    def stage(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        staged = [tensor.to(self._device).contiguous() for tensor in tensors]
        torch.cuda.current_stream(self._device).synchronize()
        return staged

    def send(self, tensors: Sequence[Tensor]) -> None:
        from vllm.distributed.weight_transfer.packed_tensor import packed_nccl_broadcast_producer

        torch.cuda.set_device(self._device)
        # The layout differs between releases, so vLLM packs. It broadcasts on streams of its own,
        # where a dead server holds up none of training's kernels, and it reads no names.
        unnamed = (("", tensor) for tensor in tensors)
        packed_nccl_broadcast_producer(unnamed, self._communicator, 0, itemgetter(1))

    def close(self) -> None:
        """It aborts a broadcast that is stuck."""
        communicator, self._communicator = self._communicator, None
        if communicator is not None:
            communicator.destroy()


class GlooBridge:
    """A `Bridge` through host memory, to the engine in `plugin`."""

    options: ClassVar[Mapping[str, Any]] = {}

    def __init__(self) -> None:
        self._group: Any = None

    def join(self, listener: socket.socket, world_size: int, timeout: float) -> None:
        host, port = listener.getsockname()[:2]
        limit = timedelta(seconds=timeout)
        store = dist.TCPStore(  # type: ignore[attr-defined]
            host, port, world_size, True, limit, master_listen_fd=listener.detach(), use_libuv=False
        )
        # Left to itself, gloo listens on whatever address the machine's name resolves to.
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=host)], limit
        self._group = gloo(store, 0, world_size, options)

    def stage(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.cpu().contiguous() for tensor in tensors]

    def send(self, tensors: Sequence[Tensor]) -> None:
        group = self._group
        for tensor in tensors:
            group.broadcast(tensor, 0).wait()

    def close(self) -> None:
        self._group = None


def choose_bridge(config: VLLMConfig, info: ServerInfo) -> Bridge:
    """Return a bridge, not yet joined, for the transport that the server offers."""
    offered = info.transport
    if info.has_other_engines:
        raise InputError(
            f"The vLLM server at {config.url} holds only some ranks of a data-parallel group, and "
            "cannot pass weights to the others. Start it without external or hybrid load "
            "balancing, or start separate servers and list them in rollout.vllm.url."
        )
    if offered not in ("nccl", "gloo"):
        raise InputError(
            f"The vLLM server at {config.url} takes weights over neither NCCL nor gloo. "
            "Start it with 'thinkrl serve'."
        )
    if config.transport not in ("auto", offered):
        raise InputError(
            f"rollout.vllm.transport is {config.transport}, but the server takes weights over "
            f"{offered} at {config.url}. Remove the key, or start the server with --transport "
            f"{config.transport}."
        )
    return NCCLBridge(str(config.url), info.gpus) if offered == "nccl" else GlooBridge()


def listen(config: VLLMConfig, port: int) -> socket.socket:
    """Listen on one address only, which is loopback if the server is reached that way."""
    address = config.bridge_address
    if address is None:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
            # Connecting a datagram socket picks a route, and sends nothing.
            route.connect((urlsplit(str(config.url)).hostname, 1))
            address = route.getsockname()[0]
    return socket.create_server((address, port))
