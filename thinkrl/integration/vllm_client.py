"""A client for vLLM servers: token ids in and out, and new weights."""

import resource
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Self

from torch import Tensor

from thinkrl.integration.vllm.balancer import Balancer
from thinkrl.integration.vllm.completions import Completion, Prompt, check_prompt
from thinkrl.integration.vllm.config import VLLMConfig
from thinkrl.integration.vllm.connection import ServerError
from thinkrl.integration.vllm.info import ServerInfo
from thinkrl.integration.vllm.process import ServerProcess
from thinkrl.integration.vllm.remote import Engine, RemoteServer, retrying
from thinkrl.integration.vllm.updates import Weights, WeightsLostError, update_servers
from thinkrl.peft.lora_factors import Factors
from thinkrl.utils.errors import InputError

__all__ = [
    "Completion",
    "Prompt",
    "ServerError",
    "ServerInfo",
    "VLLMClient",
    "VLLMConfig",
    "WeightsLostError",
]

_FILES_BESIDES_SOCKETS = 512


class VLLMClient:
    """Talks to one or several servers that `thinkrl serve` started. Threads may share it.

    All of them get the weights. A group of prompts stays on one server, and there on one
    data-parallel engine.

    Args:
        config: The servers and the deadlines. The key is read from VLLM_API_KEY.
        max_concurrent: The most completions that each engine is asked for at a time.
        process: Internal. The server, if ThinkRL has started it.
    """

    def __init__(
        self,
        config: VLLMConfig | None = None,
        *,
        max_concurrent: int = 256,
        process: ServerProcess | None = None,
    ) -> None:
        self.config, self._max_concurrent = config or VLLMConfig(), max_concurrent
        self._servers = [
            RemoteServer(own, max_concurrent, process) for own in self.config.for_each_server()
        ]
        self._balancer = Balancer[Engine]((), max_concurrent)
        self._describing = threading.Lock()
        self._sleeping_tags: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def info(self) -> ServerInfo:
        """Wait for the servers to be up, and return how they were started: the lowest limits."""
        with self._describing:
            engines = tuple(engine for server in self._servers for engine in server.describe())
            info = ServerInfo.common({str(s.config.url): s.info for s in self._servers})
            if engines != self._balancer.engines:
                _allow_sockets(len(engines) * self._max_concurrent)
                self._balancer = Balancer(engines, self._max_concurrent)
            return info

    @property
    def engines(self) -> tuple[Engine, ...]:
        """Those of all the servers, in order. It waits for servers that were never described.

        :meta private:
        """
        if not self._balancer.engines:
            self.info()
        return self._balancer.engines

    def generate(
        self, prompts: Sequence[Prompt], *, urgent: bool = False, everywhere: bool = False
    ) -> list[Completion]:
        """Return a completion of each prompt, in order. It may overlap with `update_weights`.

        Args:
            prompts: What to continue, and how.
            urgent: Internal. Do not wait behind other threads' prompts for a place.
            everywhere: Internal. Return such a list from each of `engines`, laid end to end.

        Raises:
            WeightsLostError: A server does not hold the weights that this client sent last.
        """
        if not prompts:
            return []
        for prompt in prompts:
            check_prompt(prompt)
        engines, longest = self.engines, max(len(p.token_ids) + p.max_new_tokens for p in prompts)
        for server in self._servers:
            server.info.check_length(longest, server.config)
        pinned = [engine for engine in engines for _ in prompts] if everywhere else []
        wanted = dict(enumerate([*prompts] * (len(engines) if everywhere else 1)))
        completions: dict[int, Completion] = {}

        def fill() -> None:
            missing = {index: p for index, p in wanted.items() if index not in completions}
            self._fill(completions, missing, pinned, urgent)

        retrying(self._servers[0].connection, fill)
        return [completions[index] for index in wanted]

    def update_weights(self, tensors: Iterable[tuple[str, Tensor]], version: int = 0) -> None:
        """Replace the servers' weights. Completions in flight wait, and go on with the new ones.

        Args:
            tensors: Every tensor of the model under its checkpoint name. A server on a CPU needs a
                tied head too. It is read once, a bucket at a time.
            version: Later completions carry it.

        Raises:
            ServerError: The update failed. Nothing is sampled until another one succeeds.
        """
        self._update(tensors, None, version)

    def update_adapter(
        self, adapter: Factors, base: Iterable[tuple[str, Tensor]] | None, version: int
    ) -> None:
        """Like `update_weights`, for a LoRA adapter. Its `base` is needed unless `holds_base`.

        :meta private:
        """
        self._update(base, adapter, version)

    def holds_base(self) -> bool:
        """Return whether every server has the weights that lie under this client's adapters.

        :meta private:
        """
        return all(server.updater.holds_base() for server in self._servers)

    def take_weights_as_base(self) -> None:
        """Count the weights that the servers have now as those.

        :meta private:
        """
        for server in self._servers:
            server.updater.take_weights_as_base()

    @property
    def is_asleep(self) -> bool:
        """Whether the server needs `wake_up` before it samples.

        :meta private:
        """
        return bool(self._sleeping_tags)

    def sleep(self) -> None:
        """Have the server drop its KV cache, and move its weights to the host.

        :meta private:
        """
        # Level 2 would drop the weights too, and each further rollout of a step would resend them.
        self._tell_all("POST /sleep?level=1", "falling asleep")
        self._sleeping_tags = ["weights", "kv_cache"]

    def wake_up(self, *, with_cache: bool) -> None:
        """Have the server take its memory back. Without the cache, it can only be sent weights.

        :meta private:
        """
        # vLLM ignores a whole request if one of its tags is awake.
        for tag in [tag for tag in self._sleeping_tags if with_cache or tag == "weights"]:
            self._tell_all(f"POST /wake_up?tags={tag}", "waking up")
            self._sleeping_tags.remove(tag)

    def close(self) -> None:
        """Leave the servers. Calls that are waiting on other threads end with an error."""
        with ExitStack() as stack:
            # The first is closed first, as every call waits on it.
            for server in reversed(self._servers):
                stack.callback(server.close)

    def _tell_all(self, route: str, phase: str) -> None:
        for server in self._servers:
            server.with_retries(partial(server.connection.call, route, phase))

    def _update(
        self, tensors: Iterable[tuple[str, Tensor]] | None, adapter: Factors | None, version: int
    ) -> None:
        self.info()
        update_servers(
            {server.updater: server.info for server in self._servers},
            tensors,
            adapter,
            version,
            bucket_mb=self.config.bucket_mb,
            is_asleep=self.is_asleep,
        )
        self._balancer.forget_prompts()

    def _fill(
        self,
        completions: dict[int, Completion],
        prompts: Mapping[int, Prompt],
        pinned: Sequence[Engine],
        urgent: bool,
    ) -> None:
        """Ask once for each prompt, and add the completions that whole, known weights wrote."""
        held: dict[RemoteServer, Weights] = {}
        replies: dict[int, tuple[Engine, Future[Completion | None]]] = {}
        failure: ServerError | InputError | None = None
        try:
            self._ask(prompts, pinned, urgent, held, replies)
            self._servers[0].connection.wait([reply for _, reply in replies.values()], "sampling")
        except (ServerError, InputError) as error:
            failure = error
        finally:
            for _, reply in replies.values():
                reply.cancel()
        # A restart can fall between two requests. A restarted server answers without a fault, or
        # refuses the adapter's name.
        for server, weights in held.items():
            if server.updater.current().era != weights.era:
                name = server.connection.name
                raise ServerError(f"{name} lost its weights for a time while sampling.")
        for index, (engine, reply) in replies.items():
            if reply.cancelled() or reply.exception():
                continue
            if (completion := reply.result()) is not None:
                completions[index] = completion
            elif failure is None:
                name = engine.connection.name
                failure = ServerError(f"{name} aborted a completion while sampling.")
        if failure is not None:
            raise failure

    def _ask(
        self,
        prompts: Mapping[int, Prompt],
        pinned: Sequence[Engine],
        urgent: bool,
        held: dict[RemoteServer, Weights],
        replies: dict[int, tuple[Engine, Future[Completion | None]]],
    ) -> None:
        """Add the requests to `replies`, and to `held` what each server had before its first."""
        balancer, has_failed = self._balancer, threading.Event()

        def note_failure(reply: Future[Completion | None]) -> None:
            if not reply.cancelled() and reply.exception():
                has_failed.set()

        places = ((pinned[i], [i]) for i in prompts) if pinned else balancer.place(prompts)
        with closing(places):
            for engine, indices in places:
                # A dead server always has room, and would be given every group.
                if has_failed.is_set():
                    return
                if (server := engine.server) not in held:
                    server.connection.wait_until_up()
                    held[server] = server.updater.current()
                for index in indices:
                    reply = engine.ask(prompts[index], held[server], urgent=urgent)
                    replies[index] = engine, reply
                    reply.add_done_callback(note_failure)
                    balancer.track(engine, reply)


def _allow_sockets(count: int) -> None:
    """Each completion in flight has a socket, and the usual soft limit is 1,024 open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = count + _FILES_BESIDES_SOCKETS
    if soft != resource.RLIM_INFINITY and soft < needed:
        with suppress(ValueError, OSError):
            limit = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
