"""Naming a judge: a model on a server, or a transformers model in this process."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from thinkrl.config.settings import ModelName, Settings
from thinkrl.integration.chat.client import ChatConfig
from thinkrl.rewards.judging.base import Judge, ServedJudge


class JudgeConfig(Settings):
    """The keys that every use of a judge takes. `ChatConfig` describes those for a server."""

    model: ModelName
    """With a `url`, the server's name for the model. Without one, a hub id or a folder."""
    url: str | None = None
    api_key_env: str | None = None
    max_concurrent: PositiveInt = 8
    timeout: PositiveFloat = 120
    retries: NonNegativeInt = 4
    extra_body: dict[str, Any] = Field(default_factory=dict)
    cache: Path | None = None
    max_new_tokens: PositiveInt = 4096
    """The most tokens in one reply, any reasoning included."""
    device: str = "auto"
    """Where a local judge runs."""
    trust_remote_code: bool = False
    """Run Python code that comes with a local judge."""

    @model_validator(mode="after")
    def _reject_idle_keys(self) -> Self:
        if self.url is not None:
            self.reject_unused("with a url", "device", "trust_remote_code")
            return self
        self.reject_unused("without a url", "api_key_env", "max_concurrent", "timeout", "retries")
        if self.extra_body:
            raise ValueError("'extra_body' has no effect without a url. Remove it.")
        return self

    def open(self) -> Judge:
        """Return the judge. Nothing is sent, and no weights are loaded, until it is asked."""
        if self.url is not None:
            values = self.model_dump(include=set(ChatConfig.model_fields))
            return ServedJudge(ChatConfig.parse(values), self.max_new_tokens)
        # Imported here, so that work with a server does not wait for torch.
        from thinkrl.models.config import ModelConfig
        from thinkrl.rewards.judging.local import LocalJudge

        settings = ModelConfig(
            name=self.model, device=self.device, trust_remote_code=self.trust_remote_code
        )
        return LocalJudge(settings, self.max_new_tokens, self.cache)
