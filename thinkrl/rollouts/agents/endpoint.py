"""An HTTP server for OpenAI's chat API. It hands each call to the thread that owns the sampler."""

import asyncio
import hashlib
import json
import queue
import secrets
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from thinkrl.rollouts.agents.protocol import ApiError, ChatRequest, Reply
from thinkrl.utils.errors import InputError, first_line

LOOPBACK = "127.0.0.1"
MAX_REQUEST_BYTES = 16 * 2**20
_BACKLOG = 4096


@dataclass(eq=False)
class Call:
    """A request that waits for its reply.

    Attributes:
        owner: What its key was issued for.
        reply: Takes the `Reply`, or an `ApiError`. It is cancelled if the client leaves first.
        has_arrived: Whether the reply was sent to a client that was still there.
        came_at: When it came, by `time.monotonic`.
    """

    owner: Any
    request: ChatRequest
    reply: Future[Reply] = field(default_factory=Future)
    has_arrived: bool = False
    came_at: float = field(default_factory=time.monotonic)


class Endpoint:
    """Listens on a thread of its own, until `close`.

    Args:
        model: The name that it lists and answers under. A request may name any.
        host: The address to listen on.
        port: The port, or 0 for any free one.
        is_open: Take calls without a key, from this machine's own programs.
        on_refusal: Is told, on the endpoint's thread, the owner of each request that cannot be
            read, and the error.

    Attributes:
        events: Gets each `Call`, and None when a client has left. Others may add their own.
        url: What an SDK takes as its base URL.
    """

    def __init__(
        self,
        model: str,
        host: str = LOOPBACK,
        port: int = 0,
        *,
        is_open: bool = False,
        on_refusal: Callable[[Any, ApiError], None] = lambda *_: None,
    ) -> None:
        self.model, self._is_open, self._on_refusal = model, is_open, on_refusal
        self.events = queue.SimpleQueue[Call | None]()
        self._owners: dict[bytes, Any] = {}
        # Not the loop that users' coroutines share, which one of them could block.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            None, self._loop.run_forever, "thinkrl-endpoint", daemon=True
        )
        self._thread.start()
        try:
            self._runner: web.AppRunner = self._run(self._listen(host, port))
        except OSError as error:
            self._stop_loop()
            raise InputError(f"Cannot listen on {host}:{port} ({first_line(error)}).") from error
        shown = f"[{host}]" if ":" in host else host
        self.url = f"http://{shown}:{self._runner.addresses[0][1]}/v1"

    def issue_key(self, owner: object, key: str | None = None) -> str:
        """Return a key whose calls belong to `owner`: the given one, or a new one."""
        key = key or f"sk-{secrets.token_hex(24)}"
        self._owners[_digest(key)] = owner
        return key

    def revoke_key(self, key: str) -> None:
        """Refuse a key from now on."""
        self._owners.pop(_digest(key), None)

    def close(self) -> None:
        """Drop every connection."""
        self._run(self._runner.cleanup())
        self._stop_loop()

    def _run(self, coroutine: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _stop_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _listen(self, host: str, port: int) -> web.AppRunner:
        app = web.Application(middlewares=[_openai_errors], client_max_size=MAX_REQUEST_BYTES)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_post("/v1/chat/completions", self._complete)
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01
        )
        await runner.setup()
        await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
        return runner

    def _owner_of(self, request: web.Request) -> Any:
        # A page in a browser can reach loopback too, and says where it comes from.
        if self._is_open and "Origin" not in request.headers:
            return None
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            return self._owners[_digest(key)]
        except KeyError:
            message = "The API key is wrong, or its episode has ended."
            raise ApiError(message, 401, code="invalid_api_key") from None

    async def _list_models(self, request: web.Request) -> web.Response:
        self._owner_of(request)
        model = {"id": self.model, "object": "model", "created": 0, "owned_by": "thinkrl"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        owner = self._owner_of(request)
        try:
            call = Call(owner, asked := ChatRequest.read(await request.read()))
        except ApiError as error:
            self._on_refusal(owner, error)
            raise
        self.events.put(call)
        try:
            reply = await asyncio.wrap_future(call.reply)
        except asyncio.CancelledError:
            call.reply.cancel()
            self.events.put(None)
            raise
        response = web.json_response(reply.whole(self.model))
        if asked.stream:
            chunks = map(json.dumps, reply.chunks(self.model, asked.stream_options.include_usage))
            events = "".join(f"data: {chunk}\n\n" for chunk in (*chunks, "[DONE]"))
            response = web.Response(text=events, content_type="text/event-stream")
        # Noted before the first byte leaves, as the client may then end its episode at once.
        call.has_arrived = request.transport is not None and not request.transport.is_closing()
        return response


@web.middleware
async def _openai_errors(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        refusal = error
    except web.HTTPRequestEntityTooLarge:
        refusal = ApiError(f"A request may have at most {MAX_REQUEST_BYTES >> 20} MiB.", 413)
    except web.HTTPClientError as error:
        refusal = ApiError(
            f"There is no {request.method} {request.path}. Only GET /v1/models and POST "
            "/v1/chat/completions are served, so have the client use chat completions.",
            error.status,
        )
    return web.json_response(refusal.body, status=refusal.status)


def _digest(key: str) -> bytes:
    """Keys are looked up by their hash, so that the time it takes says nothing of them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
