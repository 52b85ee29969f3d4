"""Asks for the API key on every route. vLLM itself leaves its control routes open."""

import hmac
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

Channel = Callable[..., Awaitable[Any]]


class KeyGuard:
    """ASGI middleware that refuses requests without VLLM_API_KEY, if that is set."""

    def __init__(self, app: Channel) -> None:
        self._app = app
        self._key = os.environ.get("VLLM_API_KEY", "").encode()

    async def __call__(self, scope: Mapping[str, Any], receive: Channel, send: Channel) -> None:
        """Pass a request on, or refuse it."""
        if self._admits(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"content-type", b"application/json"), (b"www-authenticate", b"Bearer")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": b'{"error": "Unauthorized"}'})

    def _admits(self, scope: Mapping[str, Any]) -> bool:
        if not self._key or scope["type"] == "lifespan" or scope["path"] == "/health":
            return True
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key, self._key)
