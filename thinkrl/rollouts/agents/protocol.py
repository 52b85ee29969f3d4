"""The requests, replies and errors of OpenAI's chat completions, as its SDKs know them."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from thinkrl.data.records import Message
from thinkrl.utils.errors import suggest

# These say how a provider is to store, route or bill a request, and leave the reply as it is.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
# Each option that cannot be honoured, with the values at which it asks for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    "parallel_tool_calls": (True,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
}
_Stop = Annotated[str, Field(min_length=1)]


class ApiError(Exception):
    """A refusal, which reaches the client in OpenAI's form."""

    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status, self.code = status, code
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """The options of a request that are read. Null is the same as leaving one out."""

    messages: Annotated[list[_Message], Field(min_length=1)]
    model: str = ""
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stop: _Stop | list[_Stop] = []
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @classmethod
    def read(cls, body: bytes) -> "ChatRequest":
        """Return the request in a body, or raise an `ApiError` that names the option at fault."""
        try:
            # A lone surrogate is valid in JSON, but no tokenizer takes one.
            text = json.dumps(json.loads(body), ensure_ascii=False).encode(errors="replace")
            given = {key: value for key, value in json.loads(text).items() if value is not None}
        except (ValueError, AttributeError, RecursionError) as error:
            raise ApiError("The body must be a JSON object.") from error
        for key, value in given.items():
            if key in _NEUTRAL and value not in _NEUTRAL[key]:
                allowed = " or ".join(map(json.dumps, _NEUTRAL[key]))
                raise ApiError(
                    f"'{key}' cannot be honoured, as tokens are drawn from the model's own "
                    f"distribution. Leave it out, or send {allowed}.",
                    param=key,
                    code="unsupported_value",
                )
            if key not in {*cls.model_fields, *_NEUTRAL, *_IGNORED}:
                hint = suggest(key, cls.model_fields)
                message = f"'{key}' is not supported. {hint}"
                raise ApiError(message, param=key, code="unsupported_parameter")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"]))
            raise ApiError(f"{place}: {fault['msg']}.", param=str(fault["loc"][0])) from error

    @property
    def stops(self) -> tuple[str, ...]:
        """The stop strings."""
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)


class Reply(NamedTuple):
    """What a request is answered with.

    Attributes:
        choices: Each one's message and finish reason.
    """

    choices: Sequence[tuple[Message, str]]
    prompt_tokens: int
    completion_tokens: int

    def whole(self, model: str) -> dict[str, Any]:
        """Return it as one `chat.completion`."""
        choices = [
            {"index": index, "message": message, "finish_reason": reason, "logprobs": None}
            for index, (message, reason) in enumerate(self.choices)
        ]
        return _head("chat.completion", model) | {"choices": choices, "usage": self._usage}

    def chunks(self, model: str, with_usage: bool | None) -> Iterator[dict[str, Any]]:
        """Yield it as the chunks of a stream: each message whole, and then its finish reason."""
        head = _head("chat.completion.chunk", model)
        for index, (message, reason) in enumerate(self.choices):
            delta = dict(message)
            if calls := message.get("tool_calls"):
                delta["tool_calls"] = [{"index": place, **call} for place, call in enumerate(calls)]
            yield head | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
            yield head | {"choices": [{"index": index, "delta": {}, "finish_reason": reason}]}
        if with_usage:
            yield head | {"choices": [], "usage": self._usage}

    @property
    def _usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }


def _head(kind: str, model: str) -> dict[str, Any]:
    identifier = f"chatcmpl-{uuid.uuid4().hex}"
    return {"id": identifier, "object": kind, "created": int(time.time()), "model": model}
