"""The HTTP core of every client: the key, deadlines, retries and cancellation."""

import asyncio
import json
import os
import ssl
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

import httpx
import tenacity

from thinkrl.utils.errors import ThinkRLError, first_line
from thinkrl.utils.secrets import remember_keys, without_key, without_keys

T = TypeVar("T")

POLL_SECONDS = 0.1
_submitting = threading.Lock()


class HttpError(ThinkRLError):
    """A request that gave no usable reply. The message is the reason, and holds no key.

    Args:
        reason: What happened, and what to do about it.
        status: The HTTP status, or the code of an error inside a 200. None if there was neither.
        is_general: Internal. Whether any other request would fail too, as with a wrong key.
    """

    def __init__(self, reason: str, status: int | None = None, *, is_general: bool = False) -> None:
        super().__init__(reason)
        self.status = status
        self.is_general = is_general


class Session:
    """Sends requests to one server, from any thread. A subclass interprets its replies.

    Requests run on an event loop, because one that blocks a thread cannot be cancelled, and vLLM
    stops generating only when the connection closes.

    Args:
        url: The server.
        key: Its API key, or "".
        timeout: The usual deadline of a request, in seconds.
        use_proxy: Use a proxy that the environment names.
        headers: Sent with every request.
    """

    def __init__(
        self,
        url: str,
        key: str,
        timeout: float,
        *,
        use_proxy: bool,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._url, self._key = url, key
        remember_keys(key)
        self._http = httpx.AsyncClient(
            headers={**(headers or {}), **({"Authorization": f"Bearer {key}"} if key else {})},
            # A kept connection may be closed by the server just as it is used again.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            # Shorter than the deadline, so that an unreachable host is told from a slow one.
            timeout=httpx.Timeout(None, connect=timeout / 2),
            verify=ssl.create_default_context(),
            trust_env=use_proxy,
        )
        self._closed = threading.Event()
        self._tasks: set[asyncio.Task[Any]] = set()

    def retry(self, work: Callable[[], T], on: type[Exception], retries: int, **options: Any) -> T:
        """Return `work()`, which is repeated if it raises `on`. `options` go to tenacity."""
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(on),
            stop=tenacity.stop_after_attempt(1 + retries),
            sleep=self._sleep,
            reraise=True,
            **options,
        )(work)

    def close(self) -> None:
        """Cancel all requests, and end every wait with an error."""
        with _submitting:
            self._closed.set()
            loop = _event_loop(os.getpid())
        asyncio.run_coroutine_threadsafe(self._cancel_all(), loop).result()

    def _start(self, request: Callable[[], Awaitable[T]]) -> Future[T]:
        async def run() -> T:
            if task := asyncio.current_task():
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            return await request()

        with _submitting:
            self._check_open()
            return asyncio.run_coroutine_threadsafe(run(), _event_loop(os.getpid()))

    async def _send(self, method: str, url: str, body: Any, timeout: float) -> httpx.Response:
        content, headers = None, {}
        if body is not None:
            content = json.dumps(body, default=str, separators=(",", ":"))
            headers = {"Content-Type": "application/json"}
        # httpx times each read alone, and some servers send spaces while they work.
        async with asyncio.timeout(timeout):
            try:
                return await self._http.request(method, url, content=content, headers=headers)
            except ssl.SSLError as error:  # httpx wraps only those of the handshake.
                raise httpx.ReadError(str(error)) from error

    async def _cancel_all(self) -> None:
        # A task that is just connecting can swallow one cancellation.
        while tasks := set(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=POLL_SECONDS)
        await self._http.aclose()

    def _quote(self, said: object) -> str:
        """Return what a server or httpx said as one short line, without keys."""
        text = " ".join(without_keys(without_key(str(said), self._key)).split())
        return text[:400].rstrip(". ") or "no reason given"

    def _quote_cause(self, error: BaseException) -> str:
        """Name the system's reason, as httpx says only that all attempts to connect failed."""
        cause = error
        while inner := cause.__cause__ or cause.__context__:
            cause = inner.exceptions[0] if isinstance(inner, BaseExceptionGroup) else inner
        if (isinstance(cause, ConnectionError) or type(cause) is OSError) and cause.errno:
            return os.strerror(cause.errno)
        return self._quote(first_line(error))

    def _sleep(self, seconds: float) -> None:
        self._closed.wait(seconds)
        self._check_open()

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise HttpError(f"the connection to {self._url} has been closed", is_general=True)


@cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One for each process, as a fork copies no thread. Users' coroutines could block theirs."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="thinkrl-http", daemon=True).start()
    return loop
