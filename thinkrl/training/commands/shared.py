"""Reading a training config for another job, and loading its model to sample from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from thinkrl.data.config import DataConfig
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading import ModelSource
from thinkrl.peft.adapters import load_for_inference
from thinkrl.sampling.sampler import Sampler
from thinkrl.training.config.schema import Config
from thinkrl.training.config.sections import RolloutConfig, TrainConfig
from thinkrl.training.pairings import Asked, asked_by_rollout, check_pairing, open_paired
from thinkrl.training.saving.layout import CONFIG, MODEL
from thinkrl.utils.errors import InputError
from thinkrl.utils.imports import import_object
from thinkrl.utils.logging import logger
from thinkrl.utils.settings import Settings


class CommandConfig(Settings):
    """The sections that every command that samples reads. A subclass adds its own."""

    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    """Only `seed` and `max_tokens_per_microbatch` are read."""

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Validate a plain dict, passing over the sections that only training reads."""
        unread = Config.model_fields.keys() - cls.model_fields.keys()
        return cls.parse({k: v for k, v in values.items() if k not in unread and v is not None})


def trained_model(model: ModelConfig) -> ModelConfig:
    """Return the settings with a run folder replaced by the model that it trained."""
    run = Path(model.name).expanduser()
    if not (run / CONFIG).is_file() or (run / "config.json").is_file():
        return model
    if not (run / MODEL).is_dir():
        raise InputError(
            f"{run} has not finished. Write its newest checkpoint as a model with "
            f"`thinkrl export {run} --out DIR`, and name that with --model."
        )
    return model.model_copy(update={"name": str(run / MODEL)})


def open_to_sample(settings: ModelConfig, config: CommandConfig) -> ModelSource:
    """Open a model for `load_sampler`."""
    return open_paired(settings, _asked_by(config))


def load_sampler(model: ModelSource, config: CommandConfig) -> Sampler:
    """Load a model for inference, with any adapter, and return a sampler of it."""
    settings = model.settings
    check_pairing(model, _asked_by(config))
    logger.info(f"Loading {settings.name} on {model.device}.")
    policy = model.family.make_policy(
        load_for_inference(model), model, fast_path=settings.fast_path, compile=settings.compile
    )
    sampler: Sampler = import_object(model.family.sampler)(
        policy,
        model.tokenizer,
        max_concurrent=config.rollout.max_concurrent,
        max_tokens=config.train.max_tokens_per_microbatch,
    )
    return sampler


def _asked_by(config: CommandConfig) -> Asked:
    return {**asked_by_rollout(config.rollout), "vllm": None}
