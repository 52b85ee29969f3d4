"""The `rollout.vllm` section of a config."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator, model_validator

from thinkrl.config.settings import Settings

KEY_VARIABLE = "VLLM_API_KEY"
_LAST_PORT = 65535


class VLLMConfig(Settings):
    """Where the vLLM server is, and how long to wait for it. Its key is read from VLLM_API_KEY."""

    # At their defaults these three are not stored, so that older runs keep their stored form.
    colocate: bool = Field(default=False, exclude_if=lambda is_on: not is_on)
    """Start a server on the trainer's own GPU, for the run. It sleeps during updates."""
    executable: str = Field(default="vllm", exclude_if=lambda command: command == "vllm")
    """Under `colocate`, vLLM's command, which may be in another environment."""
    args: tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...] = Field(
        default=(), exclude_if=lambda args: not args
    )
    """Under `colocate`, more arguments for `vllm serve`, such as `[--max-num-seqs, 64]`."""
    url: str | tuple[str, ...] = "http://127.0.0.1:8000"
    """The server, without /v1, or a list of servers that share the sampling."""
    transport: Literal["auto", "nccl", "gloo"] = "auto"
    """What carries the weights. By default, what the server was started with."""
    bridge_address: str | None = None
    """This machine's address, for the server's workers. By default, the one facing the server."""
    bridge_port: Annotated[int, Field(ge=0, le=_LAST_PORT)] = 51216
    """The port on which they find the trainer. Each further server takes the next one. 0 takes any
    free ones."""
    bucket_mb: PositiveFloat = 256
    """Weights are sent in buckets of about this many megabytes."""
    timeout: PositiveFloat = 300
    """Seconds for each phase of a weight update, and for other control requests."""
    sample_timeout: PositiveFloat = 1800
    """Seconds for one completion, including any weight updates that interrupt it."""
    startup_timeout: PositiveFloat = 600
    """Seconds to wait for a server that is starting or restarting."""
    retries: NonNegativeInt = 3
    """How often a failed request or update is tried again."""
    max_gap: PositiveFloat | None = None
    """The mean log-prob gap on the probe at which a run stops. By default, set by the precision."""

    def for_each_server(self) -> list[Self]:
        """Return a config for each server alone, with a bridge port of its own.

        :meta private:
        """
        urls, port = [self.url] if isinstance(self.url, str) else self.url, self.bridge_port
        return [
            self.model_copy(update={"url": url, "bridge_port": port and port + index})
            for index, url in enumerate(urls)
        ]

    @model_validator(mode="after")
    def _check_ports(self) -> Self:
        if (last := self.for_each_server()[-1].bridge_port) > _LAST_PORT:
            raise ValueError(f"each server takes a port, the last one {last}. Lower 'bridge_port'.")
        return self

    @model_validator(mode="after")
    def _check_colocation(self) -> Self:
        if not self.colocate:
            self.reject_unused("without colocate", "executable", "args")
            return self
        reason = "with colocate, under which ThinkRL starts a server of its own"
        self.reject_unused(reason, "url", "bridge_address", "bridge_port")
        if self.transport == "nccl":
            raise ValueError("NCCL cannot connect two processes on one GPU. Remove 'transport'.")
        return self

    @field_validator("url", mode="before")
    @classmethod
    def _check_urls(cls, given: object) -> str | tuple[str, ...]:
        if not isinstance(given, list | tuple):
            return _checked_url(given)
        if not (urls := tuple(map(_checked_url, given))):
            raise ValueError("the list is empty. Name at least one server.")
        if repeated := [url for index, url in enumerate(urls) if url in urls[:index]]:
            raise ValueError(f"{repeated[0]} is listed twice. Name each server once.")
        return urls


def _checked_url(given: object) -> str:
    parts = urlsplit(url := given if isinstance(given, str) else "")
    if "@" in url or parts.query:
        raise ValueError(f"it must hold no credentials. Put the key in {KEY_VARIABLE}.")
    if url.count("://") > 1:
        raise ValueError("write several servers as a list: [http://HOST:PORT, http://HOST:PORT].")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("write it as http://HOST:PORT.")
    return url.rstrip("/").removesuffix("/v1")
