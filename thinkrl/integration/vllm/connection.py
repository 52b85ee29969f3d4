"""Requests to a vLLM server's routes, and what their faults mean for a run."""

import asyncio
import json
import math
import os
import queue
import time
from collections.abc import Callable, Collection, Iterator
from concurrent import futures
from contextlib import nullcontext, suppress
from typing import Any

import httpx

from thinkrl.integration.http.session import POLL_SECONDS, Session
from thinkrl.integration.vllm.config import KEY_VARIABLE, VLLMConfig
from thinkrl.integration.vllm.process import ServerProcess
from thinkrl.utils.errors import InputError, ThinkRLError
from thinkrl.utils.logging import logger

LOAD_ADAPTER, UNLOAD_ADAPTER = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


class ServerError(ThinkRLError):
    """The server failed, vanished or fell silent. Another try may succeed."""


class Connection(Session):
    """A session with vLLM.

    Args:
        config: One server, and the deadlines.
        max_queued: How many of the requests sent with `queued` are in flight at a time.
        process: The server, if ThinkRL has started it.
        engine: The data-parallel rank that is to sample. By default vLLM chooses.
    """

    def __init__(
        self,
        config: VLLMConfig,
        max_queued: int,
        process: ServerProcess | None = None,
        engine: int | None = None,
    ) -> None:
        key = process.key if process else os.environ.get(KEY_VARIABLE, "")
        if not (key.isascii() and key.isprintable()) or key != key.strip():
            # httpx would refuse it too, but with the key in the message.
            raise InputError(f"{KEY_VARIABLE} must be plain ASCII, without spaces at its ends.")
        headers = {} if engine is None else {"X-data-parallel-rank": str(engine)}
        # A proxy in the environment must not be handed the key.
        super().__init__(str(config.url), key, config.timeout, use_proxy=False, headers=headers)
        self.config = config
        self._process = process
        place = f"(whose log is {process.log})" if process else f"at {config.url}"
        self.name = f"{'The' if engine is None else f'Engine {engine} of the'} vLLM server {place}"
        self._slots = asyncio.Semaphore(max_queued)

    def submit(
        self,
        route: str,
        phase: str,
        body: Any,
        timeout: float = 0,
        *,
        queued: bool = False,
        read: Callable[[bytes], Any] = json.loads,
    ) -> futures.Future[Any]:
        """Start a request, whose result is the reply's JSON.

        Args:
            route: The method and the path, such as "GET /health".
            phase: What it does, such as "pausing", for messages.
            body: Sent as JSON.
            timeout: Seconds from when it is sent, in place of the config's `timeout`.
            queued: It asks for a completion, and waits for its turn.
            read: Parses the reply, as soon as it arrives.
        """
        timeout = timeout or self.config.timeout
        return self._start(lambda: self._request(route, phase, body, timeout, queued, read))

    def call(self, route: str, phase: str, body: Any = None, *, timeout: float = 0) -> Any:
        """Send a request once, and return the reply's JSON."""
        reply = self.submit(route, phase, body, timeout)
        self.wait([reply], phase)
        return reply.result()

    def wait(
        self, work: Collection[futures.Future[Any]], phase: str, timeout: float = math.inf
    ) -> None:
        """Wait for all of `work`. At the first failure, cancel the rest and raise it."""
        deadline, pending = time.monotonic() + timeout, set(work)
        # `futures.wait` would go through thousands of pending completions at every poll.
        done: queue.SimpleQueue[futures.Future[Any]] = queue.SimpleQueue()
        for future in pending:
            future.add_done_callback(done.put)
        try:
            while pending:
                finished = None
                with suppress(queue.Empty):
                    finished = done.get(timeout=POLL_SECONDS)
                self._check_open()
                if finished is not None:
                    pending.remove(finished)
                    finished.result()
                if pending and time.monotonic() > deadline:
                    raise self._too_slow(phase, timeout, "timeout")
        finally:
            for unfinished in pending:
                unfinished.cancel()

    def polls(self, seconds: float) -> Iterator[float]:
        """Yield the time that is left, at growing intervals, until there is none."""
        deadline, interval = time.monotonic() + seconds, POLL_SECONDS / 4
        while (left := deadline - time.monotonic()) > 0:
            yield left
            self._sleep(min(interval := min(2 * interval, 1), left))

    def wait_until_up(self) -> None:
        """Wait for a server that is starting or restarting."""
        limit, reason, process = self.config.startup_timeout, "", self._process
        for left in self.polls(limit):
            if process is not None:
                process.check_alive()
            try:
                self.call("GET /health", "starting", timeout=min(left, self.config.timeout))
                return
            except ServerError as error:
                if not reason and process is None:
                    logger.info(f"{self.name} is not up. Waiting {limit:g} s for it.")
                reason = reason or str(error)
        advice = "Start it with 'thinkrl serve MODEL', correct rollout.vllm.url, or raise"
        raise ThinkRLError(
            f"{reason} It did not come up within {limit:g} s. {'Raise' if process else advice} "
            "rollout.vllm.startup_timeout."
        )

    async def _request(
        self,
        route: str,
        phase: str,
        body: Any,
        timeout: float,
        queued: bool,
        read: Callable[[bytes], Any],
    ) -> Any:
        method, path = route.split()
        try:
            async with self._slots if queued else nullcontext():
                reply = await self._send(method, self._url + path, body, timeout)
        except TimeoutError:
            key = "sample_timeout" if path == "/v1/completions" else "timeout"
            raise self._too_slow(phase, timeout, key) from None
        except httpx.RequestError as error:
            reason = self._quote_cause(error)
            raise ServerError(f"{self.name} was unreachable while {phase} ({reason}).") from None
        if not reply.is_success:
            raise self._refusal(reply, phase)
        try:
            is_json = reply.content and path not in (LOAD_ADAPTER, UNLOAD_ADAPTER)
            return read(reply.content) if is_json else None
        except ValueError:
            raise InputError(
                f"{self.config.url} does not answer {path} as vLLM does. Check rollout.vllm.url."
            ) from None

    def _refusal(self, reply: httpx.Response, phase: str) -> ThinkRLError:
        status = reply.status_code
        if status in (401, 403):
            return InputError(
                f"{self.name} refused the API key. Set {KEY_VARIABLE} to the key that it was "
                "started with."
            )
        # This route's 404 is for a folder that the server cannot see.
        if status in (404, 405) and reply.url.path != LOAD_ADAPTER:
            return InputError(
                f"{self.name} lacks the route {reply.url.path}. Start it with 'thinkrl serve', "
                "which turns the control routes on, on vLLM 0.32 or newer."
            )
        try:
            reason = reply.json()["error"]["message"]
        except (ValueError, KeyError, TypeError):
            reason = reply.text
        message = f"{self.name} answered {status} while {phase}: {self._quote(reason)}."
        if status >= 500 or status in (408, 429):
            return ServerError(f"{message} Its log has the cause.")
        return InputError(message)

    def _too_slow(self, phase: str, seconds: float, key: str) -> ServerError:
        return ServerError(
            f"{self.name} did not finish {phase} within {seconds:.3g} s. If it is stuck, restart "
            f"it. If it is only slow, raise rollout.vllm.{key}."
        )
