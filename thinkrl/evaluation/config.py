"""The config of an evaluation: a training config will do, and so will a run folder."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import model_validator

from thinkrl.integration.chat.client import ChatConfig
from thinkrl.models.config import ModelConfig
from thinkrl.rewards.config import RewardConfig, Rewards
from thinkrl.rollouts.command_config import CommandConfig, trained_model
from thinkrl.utils.logging import logger


class EvalConfig(CommandConfig):
    """The sections of a config that evaluation reads."""

    model: ModelConfig | None = None
    """The model to load. A run folder stands for its trained model."""
    server: ChatConfig | None = None
    """A chat server to ask, in place of `model`."""
    rewards: Rewards = (RewardConfig(name="math"),)
    """Each gets its own figures."""

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Validate a plain dict. Beside a server, the model is ignored."""
        has_server = values.get("server") is not None
        config = super().from_mapping({**values, "model": None} if has_server else values)
        changes: dict[str, Any] = {}
        if config.model is not None:
            changes["model"] = trained_model(config.model)
        if config.rollout.temperature == 0 and config.rollout.samples_per_prompt > 1:
            logger.info("At rollout.temperature=0 completions are all alike, so each row gets one.")
            changes["rollout"] = config.rollout.model_copy(update={"samples_per_prompt": 1})
        return config.model_copy(update=changes)

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        if self.model is None and self.server is None:
            raise ValueError("Name a model with --model, or a server with server.url and .model.")
        if self.data.eval is None:
            raise ValueError("data.eval is null. Name the rows to evaluate on with --data.")
        if self.server is not None:
            reason = "with a chat server (server.extra_body passes a server's own fields)"
            keys = ("top_k", "min_p", "repetition_penalty", "thinking_budget")
            self.rollout.reject_unused(reason, *keys)
            self.rollout.reject_unused("with a chat server", "method")
            self.data.reject_unused(reason, "chat_template_options")
            self.data.reject_unused("with a chat server", "examples")
            if self.data.chat is False:
                raise ValueError("data.chat is false, but a chat server takes only messages.")
            if key := self.rollout.turn_taker:
                raise ValueError(f"{key} needs a model's tokens. Use --model.")
        return self
