"""The config of an evaluation: a training config will do, and so will a run folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from thinkrl.data.config import DataConfig
from thinkrl.integration.chat_client import ChatConfig
from thinkrl.models.config import ModelConfig
from thinkrl.rewards.config import RewardConfig
from thinkrl.training.config.schema import Config
from thinkrl.training.config.sections import RolloutConfig, TrainConfig
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger
from thinkrl.utils.settings import Settings


class EvalConfig(Settings):
    """The sections of a config that evaluation reads."""

    model: ModelConfig | None = None
    """The model to load. A run folder stands for its trained model."""
    server: ChatConfig | None = None
    """A chat server to ask, in place of `model`."""
    data: DataConfig = DataConfig()
    rewards: Annotated[tuple[RewardConfig, ...], Field(min_length=1)] = (RewardConfig(name="math"),)
    """The first of them decides which answers are correct."""
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    """Only `seed` and `max_tokens_per_microbatch` are read."""

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "EvalConfig":
        """Validate a plain dict, passing over the sections that only training reads."""
        unread = Config.model_fields.keys() - cls.model_fields.keys()
        if values.get("server") is not None:
            unread.add("model")
        config = cls.parse({k: v for k, v in values.items() if k not in unread and v is not None})
        changes: dict[str, Any] = {}
        if config.model is not None:
            changes["model"] = trained_model(config.model)
        if config.rollout.temperature == 0 and config.rollout.samples_per_prompt > 1:
            logger.info("At rollout.temperature=0 answers do not differ, so each row gets one.")
            changes["rollout"] = config.rollout.model_copy(update={"samples_per_prompt": 1})
        return config.model_copy(update=changes)

    @field_validator("rewards", mode="before")
    @classmethod
    def _from_one_reward(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        if self.model is None and self.server is None:
            raise ValueError("Name a model with --model, or a server with server.url and .model.")
        if self.data.eval is None:
            raise ValueError("data.eval is null. Name the rows to evaluate on with --data.")
        if self.server is not None:
            reason = "with a chat server (server.extra_body passes a server's own fields)"
            self.rollout.reject_unused(reason, "top_k", "repetition_penalty", "thinking_budget")
            self.data.reject_unused(reason, "chat_template_options")
            self.data.reject_unused("with a chat server", "examples")
            if self.data.chat is False:
                raise ValueError("data.chat is false, but a chat server takes only messages.")
            if self.rollout.environment is not None:
                raise ValueError("rollout.environment needs a model's tokens. Use --model.")
        return self


def trained_model(model: ModelConfig) -> ModelConfig:
    """Return the settings with a run folder replaced by the model that it trained."""
    run = Path(model.name).expanduser()
    if not (run / "config.yaml").is_file() or (run / "config.json").is_file():
        return model
    if not (run / "model").is_dir():
        raise InputError(
            f"{run} has not finished. Write its newest checkpoint as a model with "
            f"`thinkrl export {run} --out DIR`, and name that with --model."
        )
    return model.model_copy(update={"name": str(run / "model")})
