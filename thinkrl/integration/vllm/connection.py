"""HTTP to a vLLM server: deadlines, the key, and waits that end when the connection is closed."""

import asyncio
import os
import ssl
import threading
import time
from collections.abc import Collection, Iterator
from concurrent import futures
from contextlib import nullcontext
from typing import Any

import httpx

from thinkrl.integration.vllm.config import KEY_VARIABLE, VLLMConfig
from thinkrl.utils.errors import InputError, ThinkRLError, first_line
from thinkrl.utils.logging import logger
from thinkrl.utils.secrets import remember_keys, without_key

_POLL_SECONDS = 0.1


class ServerError(ThinkRLError):
    """The server failed, vanished or fell silent. Another try may succeed."""


class Connection:
    """Sends requests from any thread.

    They run on an event loop of its own, because a request that blocks a thread cannot be
    cancelled, and vLLM stops writing an answer only when its connection closes.

    Args:
        config: The server and the deadlines.
        max_queued: How many of the requests sent with `queued` are in flight at a time.
    """

    def __init__(self, config: VLLMConfig, max_queued: int) -> None:
        self.config = config
        self.name = f"The vLLM server at {config.url}"
        key = os.environ.get(KEY_VARIABLE, "")
        if not (key.isascii() and key.isprintable()) or key != key.strip():
            # httpx would refuse it too, but with the key in the message.
            raise InputError(f"{KEY_VARIABLE} must be plain ASCII, without spaces at its ends.")
        self._key = key
        remember_keys(key)
        self._http = httpx.AsyncClient(
            base_url=config.url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # A kept connection may be closed by the server just as it is used again.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            timeout=httpx.Timeout(None, connect=config.timeout),
            verify=ssl.create_default_context(),
            # A proxy in the environment must not be handed the key.
            trust_env=False,
        )
        self._slots = asyncio.Semaphore(max_queued)
        self._closed = threading.Event()
        self._closing = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def submit(
        self,
        route: str,
        phase: str,
        body: Any = None,
        *,
        timeout: float | None = None,
        queued: bool = False,
    ) -> futures.Future[Any]:
        """Start a request, whose result is the reply's JSON.

        Args:
            route: The method and the path, such as "GET /health".
            phase: What it does, such as "pausing", for messages.
            body: Sent as JSON.
            timeout: Seconds from when it is sent, in place of the config's `timeout`.
            queued: It is an answer to write, which waits for its turn.
        """
        with self._closing:
            self._check_open()
            request = self._request(route, phase, body, timeout or self.config.timeout, queued)
            return asyncio.run_coroutine_threadsafe(request, self._loop)

    def call(
        self, route: str, phase: str, body: Any = None, *, timeout: float | None = None
    ) -> Any:
        """Send a request once, and return the reply's JSON."""
        reply = self.submit(route, phase, body, timeout=timeout)
        self.wait([reply], phase)
        return reply.result()

    def wait(
        self, work: Collection[futures.Future[Any]], phase: str, timeout: float = float("inf")
    ) -> None:
        """Wait for all of `work`. At the first failure, cancel the rest and raise it."""
        deadline, pending = time.monotonic() + timeout, set(work)
        try:
            while pending:
                done, pending = futures.wait(pending, _POLL_SECONDS, futures.FIRST_EXCEPTION)
                self._check_open()
                for finished in done:
                    finished.result()
                if pending and time.monotonic() > deadline:
                    raise self._too_slow(phase, timeout, "timeout")
        finally:
            for unfinished in pending:
                unfinished.cancel()

    def polls(self, seconds: float) -> Iterator[float]:
        """Yield the time that is left, at growing intervals, until there is none."""
        deadline, interval = time.monotonic() + seconds, _POLL_SECONDS / 4
        while (left := deadline - time.monotonic()) > 0:
            yield left
            self.sleep(min(interval := min(2 * interval, 1), left))

    def sleep(self, seconds: float) -> None:
        """Wait, unless the connection is closed."""
        self._closed.wait(seconds)
        self._check_open()

    def wait_until_up(self) -> None:
        """Wait for a server that is starting or restarting."""
        limit, reason = self.config.startup_timeout, ""
        for left in self.polls(limit):
            try:
                self.call("GET /health", "starting", timeout=min(left, self.config.timeout))
            except ServerError as error:
                if not reason:
                    logger.info(f"{self.name} is not up. Waiting {limit:g} s for it.")
                reason = reason or str(error)
            else:
                return
        raise ThinkRLError(
            f"{reason} It did not come up within {limit:g} s. Start it with 'thinkrl serve MODEL', "
            "correct rollout.vllm.url, or raise rollout.vllm.startup_timeout."
        )

    def close(self) -> None:
        """Drop all requests, and end every wait with an error."""
        with self._closing:
            if self._closed.is_set():
                return
            self._closed.set()
        asyncio.run_coroutine_threadsafe(self._drop_requests(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _drop_requests(self) -> None:
        # A task that is just connecting can swallow one cancellation.
        while requests := asyncio.all_tasks() - {asyncio.current_task()}:
            for request in requests:
                request.cancel()
            await asyncio.wait(requests, timeout=_POLL_SECONDS)
        await self._http.aclose()

    async def _request(
        self, route: str, phase: str, body: Any, timeout: float, queued: bool
    ) -> Any:
        method, path = route.split()
        try:
            async with self._slots if queued else nullcontext(), asyncio.timeout(timeout):
                reply = await self._http.request(method, path, json=body)
        except TimeoutError:
            key = "sample_timeout" if path == "/v1/completions" else "timeout"
            raise self._too_slow(phase, timeout, key) from None
        except httpx.RequestError as error:
            reason = without_key(first_line(error), self._key)
            raise ServerError(f"{self.name} was unreachable while {phase} ({reason}).") from None
        if not reply.is_success:
            raise self._refusal(reply, phase)
        try:
            return reply.json() if reply.content else None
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
        if status in (404, 405):
            return InputError(
                f"{self.name} lacks the route {reply.url.path}. Start it with 'thinkrl serve', "
                "which turns the control routes on, on vLLM 0.32 or newer."
            )
        try:
            reason = str(reply.json()["error"]["message"])
        except (ValueError, KeyError, TypeError):
            reason = reply.text
        reason = without_key(reason, self._key)
        message = f"{self.name} answered {status} while {phase}: {reason[:400].rstrip('. ')}."
        if status >= 500 or status in (408, 429):
            return ServerError(f"{message} Its log has the cause.")
        return InputError(message)

    def _too_slow(self, phase: str, seconds: float, key: str) -> ServerError:
        return ServerError(
            f"{self.name} did not finish {phase} within {seconds:.3g} s. If it is stuck, restart "
            f"it. If it is only slow, raise rollout.vllm.{key}."
        )

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise ThinkRLError("The connection to vLLM has been closed.")
