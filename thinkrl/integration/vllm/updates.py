"""Replacing vLLM servers' weights, and knowing whether they still hold them."""

import socket
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinkrl.integration.vllm.adapters import AdapterError, AdapterLoader
from thinkrl.integration.vllm.bridge import Bridge, choose_bridge, listen
from thinkrl.integration.vllm.connection import Connection, ServerError
from thinkrl.integration.vllm.info import ServerInfo
from thinkrl.peft.lora_factors import Factors
from thinkrl.utils.errors import InputError, ThinkRLError, first_line

# The server's weight version from the start of an update to its end, for every client to see.
_INCOMPLETE = "incomplete"
_FAREWELL_SECONDS = 2

_Bucket = dict[str, Tensor]


class WeightsLostError(ThinkRLError):
    """The server does not hold the weights that were sent last. Send them again."""


class Weights(NamedTuple):
    """The weights that a server holds.

    Attributes:
        label: The server's name for them. Each update has its own, so no restart can imitate it.
        version: The number that this client sent them under, or None if it has sent none.
        era: Two sightings with the same era have only this client's whole weights between them.
        has_adapter: Whether a request must name the adapter to get them.
    """

    label: str
    version: int | None
    era: int
    has_adapter: bool


class Updater:
    """Sends weights over vLLM's transfer routes. The server is paused until they are whole.

    Args:
        connection: The server.
        scratch: Where adapters are written. By default, the system's temporary folder.
    """

    def __init__(self, connection: Connection, scratch: Path | None = None) -> None:
        self._connection = connection
        self._adapters = AdapterLoader(connection, scratch)
        self._has_adapter = False
        self._base_label: str | None = None
        self._lock = threading.Lock()
        self._bridge: Bridge | None = None
        self._has_listened = False
        self._label: str | None = None
        self._version: int | None = None
        self._era = 0

    def current(self) -> Weights:
        """Wait for any update to end, and return what the server holds.

        Raises:
            WeightsLostError: This client has sent weights, and the server holds others.
        """
        connection = self._connection
        for _ in connection.polls(connection.config.timeout):
            with self._lock:
                label = self._read_label()
                if self._label not in (None, label):
                    raise WeightsLostError(
                        f"{connection.name} does not hold the weights that were sent last. It was "
                        "restarted, an update failed, or another trainer uses it."
                    )
                if label != _INCOMPLETE:
                    return Weights(label, self._version, self._era, self._has_adapter)
                self._era += 1
        raise ThinkRLError(
            f"{connection.name} is still in the middle of a weight update after "
            f"{connection.config.timeout:g} s. Send it whole weights, or restart it."
        )

    def holds_base(self) -> bool:
        """Return whether an adapter alone would make the server's weights whole."""
        return self._base_label == self._read_label()

    def take_weights_as_base(self) -> None:
        """Count the weights that the server has now as those under the adapters to come."""
        self._base_label = self._read_label()

    @contextmanager
    def updating(
        self,
        adapter: Factors | None,
        version: int,
        info: ServerInfo,
        *,
        keeps_base: bool,
        is_asleep: bool,
    ) -> Iterator[Callable[[_Bucket], None] | None]:
        """Pause the server, and yield what sends it a bucket, unless it `keeps_base`.

        `update_servers` describes the rest.
        """
        call = self._connection.call
        with self._lock:
            expected, self._label = self._label, f"{version}-{uuid.uuid4().hex}"
            base, self._base_label = self._base_label, None
            try:
                held = self._read_label()
                if keeps_base and held != base:
                    raise WeightsLostError(f"{self._connection.name} has lost the adapter's base.")
                # Completions in flight name the adapter or do not, whatever the weights become.
                if held != expected or self._has_adapter != (adapter is not None):
                    self._era += 1
                if held != expected:
                    self._detach()
                if not keeps_base and self._bridge is None:
                    self._bridge = self._attach(info)
                if not is_asleep:
                    # Completions in flight are kept, and their cache is rebuilt with new weights.
                    call("POST /pause?mode=keep&clear_cache=true", "pausing")
                call("POST /update_weight_version", "pausing", {"new_version": _INCOMPLETE})
                if held == _INCOMPLETE:
                    self._end_abandoned_update()
                if keeps_base or self._bridge is None:
                    yield None
                else:
                    call("POST /start_weight_update", "starting a weight update")
                    yield partial(self._send, self._bridge)
                    label = {"weight_version": _INCOMPLETE}
                    call("POST /finish_weight_update", "finishing a weight update", label)
                if adapter is not None:
                    self._load(adapter)
                call("POST /update_weight_version", "resuming", {"new_version": self._label})
                if not is_asleep:
                    call("POST /resume", "resuming")
            except BaseException:
                # The server may hold the label and yet be paused, so the label must not count.
                self._label = uuid.uuid4().hex
                self._detach()
                raise
            self._version, self._has_adapter = version, adapter is not None
            self._base_label = self._label if self._has_adapter else None

    def close(self) -> None:
        """Leave the bridge, and free the server's end unless another trainer has taken it."""
        if (self._bridge is not None or self._has_adapter) and not self._lock.locked():
            with suppress(ThinkRLError):
                if self._read_label(_FAREWELL_SECONDS) == self._label:
                    self._say_farewell()
        self._detach()
        self._adapters.remove_files()

    def _say_farewell(self) -> None:
        if self._has_adapter:
            self._adapters.unload(_FAREWELL_SECONDS)
        if self._bridge is not None:
            route = "POST /shutdown_weight_transfer_engine"
            self._connection.call(route, "closing the bridge", timeout=_FAREWELL_SECONDS)

    def _load(self, adapter: Factors) -> None:
        self._adapters.write(adapter)
        try:
            self._adapters.load()
        except (ServerError, InputError) as error:
            # A server that is gone, or has restarted, has said nothing about the adapter.
            if self._read_label() != _INCOMPLETE:
                raise ServerError(str(error)) from error
            raise AdapterError(str(error)) from error

    def _read_label(self, timeout: float = 0) -> str:
        reply = self._connection.call("GET /weight_info", "naming its weights", timeout=timeout)
        return str(reply["weight_version"])

    def _attach(self, info: ServerInfo) -> Bridge:
        config, phase = self._connection.config, "joining the weight bridge"
        bridge = choose_bridge(config, info)
        world_size = 1 + self._connection.call("GET /get_world_size", phase)["world_size"]
        listener = self._listen()
        address, port = listener.getsockname()
        place = {"master_address": address, "master_port": port, **bridge.options}
        self._exchange(
            "POST /init_weight_transfer_engine",
            f"{phase} at {address}:{port}",
            {"init_info": {**place, "rank_offset": 1, "world_size": world_size}},
            lambda: bridge.join(listener, world_size, config.timeout),
        )
        return bridge

    def _listen(self) -> socket.socket:
        config = self._connection.config
        try:
            listener = listen(config, config.bridge_port)
        except OSError as error:
            if self._has_listened:
                # A bridge whose peer has vanished keeps its port until its own deadline.
                return listen(config, 0)
            raise InputError(
                f"The weight bridge could not listen on port {config.bridge_port}: {error}. Choose "
                "another rollout.vllm.bridge_port, or correct rollout.vllm.bridge_address."
            ) from error
        self._has_listened = True
        return listener

    def _detach(self) -> None:
        bridge, self._bridge = self._bridge, None
        if bridge is not None:
            bridge.close()

    def _end_abandoned_update(self) -> None:
        # vLLM cannot cancel an update, and only finishing one discards its half-loaded layers.
        # Starting fails if the old update is still open, and finishing if it lacks tensors.
        for route in ("POST /start_weight_update", "POST /finish_weight_update"):
            with suppress(ServerError):
                self._connection.call(route, "ending an abandoned weight update")

    def _send(self, bridge: Bridge, bucket: _Bucket) -> None:
        tensors = bridge.stage(list(bucket.values()))
        # The next server needs no second copy to the host.
        bucket.update(zip(list(bucket), tensors, strict=True))
        contents = {
            "names": list(bucket),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors],
            "shapes": [list(tensor.shape) for tensor in tensors],
        }
        body = {"update_info": contents}
        self._exchange(
            "POST /update_weights", "receiving weights", body, lambda: bridge.send(tensors)
        )

    def _exchange(self, route: str, phase: str, body: Any, own_part: Callable[[], None]) -> None:
        """Send a request that the server answers only once `own_part` has run.

        A collective cannot be interrupted, so it gets a thread that can be left behind.
        """
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()

        def run() -> None:
            try:
                own_part()
            except Exception as error:
                cause = first_line(error)
                reason = f"{self._connection.name}: the bridge broke while {phase} ({cause})."
                done.set_exception(error if isinstance(error, InputError) else ServerError(reason))
            else:
                done.set_result(None)

        reply = self._connection.submit(route, phase, body)
        threading.Thread(target=run, daemon=True).start()
        self._connection.wait([reply, done], phase, self._connection.config.timeout)


def update_servers(
    servers: Mapping[Updater, ServerInfo],
    tensors: Iterable[tuple[str, Tensor]] | None,
    adapter: Factors | None,
    version: int,
    *,
    bucket_mb: float,
    is_asleep: bool,
) -> None:
    """Try once to replace the weights. After a failure, those that are not whole stay paused.

    Args:
        servers: They compute in the same dtype.
        tensors: All of the model's, read once, or None to keep the base that the servers hold.
        adapter: What to sample with on top of them, if anything.
        version: Later completions carry it.
        bucket_mb: About how much is sent at a time.
        is_asleep: The KV cache is gone. Then a server is paused already, and waking resumes it.
    """
    with ExitStack() as stack:
        options = {"keeps_base": tensors is None, "is_asleep": is_asleep}
        senders = [
            stack.enter_context(updater.updating(adapter, version, info, **options))
            for updater, info in servers.items()
        ]
        dtype = next(iter(servers.values())).dtype
        for bucket in _buckets(() if tensors is None else tensors, dtype, bucket_mb * 2**20):
            # In turn, so that a server which dies leaves no other waiting inside a broadcast.
            for send in filter(None, senders):
                send(bucket)


def _buckets(
    tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype, max_bytes: float
) -> Iterator[_Bucket]:
    bucket: _Bucket = {}
    size = 0
    for name, tensor in tensors:
        # The server would round matrices anyway. Vectors are small, and it keeps some in float32.
        is_matrix = tensor.is_floating_point() and tensor.ndim > 1
        bucket[name] = tensor.detach().to(dtype if is_matrix else tensor.dtype)
        size += bucket[name].nbytes
        if size >= max_bytes:
            yield bucket
            bucket.clear()
            size = 0
    if bucket:
        yield bucket
