"""One client for OpenRouter, vLLM, LiteLLM, llama.cpp and other OpenAI-compatible servers."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, field_serializer

from thinkrl.integration.chat.cache import ReplyCache
from thinkrl.integration.chat.replies import Reply, Usage, read_json
from thinkrl.integration.http.client import HttpClient
from thinkrl.integration.http.config import HttpConfig
from thinkrl.integration.http.session import HttpError
from thinkrl.utils.errors import refuse_hidden
from thinkrl.utils.logging import WarnOnce
from thinkrl.utils.secrets import find_secrets, hide_secrets, remember_keys

_REJECTIONS = (400, 422, 501)
_UNSUPPORTED = re.compile(r"unsupported|(not|n't) support", re.IGNORECASE)
# OpenAI's reasoning models refuse these.
_REFUSABLE = {"max_tokens", "temperature", "top_p"}


class ChatConfig(HttpConfig):
    """A chat server and its model. `url` is the part before /chat/completions."""

    model: Annotated[str, Field(min_length=1)]
    """The model, as the server names it."""
    cache: Path | None = None
    """A folder that keeps replies. It knows a model only by its url and its name."""
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """Further fields for each request. A null removes one."""

    @field_serializer("extra_body", when_used="json")
    def _hide_keys(self, fields: dict[str, Any]) -> Any:
        return hide_secrets(fields)


class ChatError(HttpError):
    """A call that gave no usable reply. The message is the reason."""


class ChatClient:
    """Asks one model on one server, from any thread.

    Args:
        config: The server, the model and the limits.

    Attributes:
        usage: The calls and tokens so far.
    """

    def __init__(self, config: ChatConfig) -> None:
        refuse_hidden({"extra_body": config.extra_body})
        remember_keys(*(value for _, value in find_secrets(config.extra_body)))
        self.config = config
        self.usage = Usage()
        self._url = config.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._model = config.model
        if urlsplit(config.url).hostname == "openrouter.ai" and config.model.count("/") > 1:
            # LiteLLM's routing prefix. OpenRouter's own "openrouter/auto" has only two parts.
            self._model = config.model.removeprefix("openrouter/")
        self._cache = ReplyCache(config.cache)
        self._http = HttpClient(config)
        self._takes_schemas = True
        self._refused: set[str] = set()
        self._warn = WarnOnce()

    def complete(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        temperature: float = 0.0,
        max_new_tokens: int = 1024,
        top_p: float = 1.0,
        stop: Sequence[str] = (),
        seed: int | None = None,
        schema: Mapping[str, Any] | None = None,
        check: Callable[[Any], object] | None = None,
    ) -> Reply:
        """Return the model's completion. Its text is empty only if `max_new_tokens` cut it off.

        Args:
            messages: The conversation.
            temperature: 0 is greedy. A model that refuses it uses its default, with a warning.
            max_new_tokens: The most tokens in the completion.
            top_p: Draw from the fewest tokens whose probabilities reach this sum.
            stop: Strings that end the completion.
            seed: Tells apart the samples of one prompt, for the server and for the cache.
            schema: A JSON schema with an object at its root. The text is then bare JSON. A server
                that rejects schemas gets it in the prompt, and some ignore it: use `check`.
            check: Takes the parsed JSON, and raises `ValueError` if it will not do.

        Raises:
            ChatError: There is no usable reply. Nothing is cached.
        """
        fields = {
            "model": self._model,
            "messages": [dict(message) for message in messages],
            "temperature": float(temperature),
            "max_tokens": max_new_tokens,
            "top_p": None if top_p == 1 else top_p,
            "stop": list(stop) or None,
            # Some servers take no more than a signed 32-bit number.
            "seed": None if seed is None else seed % 2**31,
            **self.config.extra_body,
        }
        body = {name: value for name, value in fields.items() if value is not None}
        request = (self._url, body, seed, schema)
        if (cached := self._cache.get(request)) is not None:
            self.usage.add_cached()
            return Reply(**cached)
        try:
            reply = self._read(self._send(body, schema))
        except HttpError as error:
            raise ChatError(str(error), error.status, is_general=error.is_general) from None
        if schema is not None:
            reply = _as_json(reply, check)
        return Reply(**self._cache.keep(request, asdict(reply))) if reply.text else reply

    def close(self) -> None:
        """Send nothing more, and wait for the calls in flight."""
        self._http.close()

    def _send(self, body: dict[str, Any], schema: Mapping[str, Any] | None) -> dict[str, Any]:
        if schema is None:
            return self._post(body)
        if self._takes_schemas:
            named = {"name": "reply", "strict": True, "schema": schema}
            wanted = {"response_format": {"type": "json_schema", "json_schema": named}}
            try:
                return self._post({**body, **wanted})
            except HttpError as error:
                if error.status not in _REJECTIONS:
                    raise
        *earlier, last = body["messages"]
        content = f"{last['content']}\n\nThe reply must be JSON that fits: {json.dumps(schema)}"
        messages = [*earlier, {**last, "content": content}]
        answered = self._post({**body, "messages": messages})
        # Only now is it clear that the schema was at fault, and not, say, a prompt too long.
        self._takes_schemas = False
        return answered

    def _post(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """Learn from the server's errors, as a model's name does not say which fields it takes."""
        while True:
            sent = {name: value for name, value in body.items() if name not in self._refused}
            if "max_tokens" in body and "max_tokens" not in sent:
                sent.setdefault("max_completion_tokens", body["max_tokens"])
            try:
                return self._http.post(self._url, sent)
            except HttpError as error:
                # The fields that the user has set are sent as they are.
                optional = (_REFUSABLE & sent.keys()) - self.config.extra_body.keys()
                named = {name for name in optional if name in str(error)}
                if not (named and error.status in _REJECTIONS and _UNSUPPORTED.search(str(error))):
                    raise
            self._refused |= named
            for name in sorted(named - {"max_tokens"}):
                refusal = f"{self.config.model} refuses {name}={sent[name]}"
                self._warn(name, f"{refusal}, so it samples with its default.")

    def _read(self, answered: dict[str, Any]) -> Reply:
        usage = answered.get("usage")
        counts = [
            usage[name] if isinstance(usage, dict) and isinstance(usage.get(name), int) else 0
            for name in ("prompt_tokens", "completion_tokens")
        ]
        self.usage.add_call(*counts)
        match answered:
            case {"choices": [{"message": dict(message)} as choice, *_]}:
                text, reason = message.get("content"), str(choice.get("finish_reason") or "stop")
            case _:
                raise ChatError(f"{self._url} did not answer as a chat server does. Check the url")
        if isinstance(text, str) and text.strip():
            return Reply(text, reason, *counts)
        if reason == "length":
            return Reply("", reason, *counts)
        if refusal := message.get("refusal"):
            raise ChatError(f"the model refused: {refusal!r:.200}")
        raise ChatError(f"the reply is empty, and its finish reason is {reason!r:.40}")


def _as_json(reply: Reply, check: Callable[[Any], object] | None) -> Reply:
    try:
        value = read_json(reply.text)
        if check is not None:
            check(value)
    except ValueError as error:
        if reply.finish_reason == "length":
            raise ChatError("the reply ran out of tokens. Raise max_new_tokens") from None
        raise ChatError(f"the reply is unreadable, as {error}") from None
    return replace(reply, text=json.dumps(value))
