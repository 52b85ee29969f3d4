"""The `rollout.vllm` section of a config."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator, model_validator

from thinkrl.config.settings import Settings

KEY_VARIABLE = "VLLM_API_KEY"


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
    url: str = "http://127.0.0.1:8000"
    """The server, without /v1."""
    transport: Literal["auto", "nccl", "gloo"] = "auto"
    """What carries the weights. By default, what the server was started with."""
    bridge_address: str | None = None
    """This machine's address, for the server's workers. By default, the one facing the server."""
    bridge_port: Annotated[int, Field(ge=0, le=65535)] = 51216
    """The port on which they find the trainer. 0 takes any free one."""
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

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if "@" in url or parts.query:
            raise ValueError(f"it must hold no credentials. Put the key in {KEY_VARIABLE}.")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("write it as http://HOST:PORT.")
        return url.rstrip("/").removesuffix("/v1")
