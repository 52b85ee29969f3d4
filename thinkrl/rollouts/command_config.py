"""Reading a training config for another job, and loading its model to sample from."""

from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any, Self

from thinkrl.config.runs import check_saved_model, model_folder, run_of_model
from thinkrl.config.settings import Settings
from thinkrl.config.train import TrainConfig
from thinkrl.data.config import DataConfig
from thinkrl.models.compatibility import Asked, check_pairing, open_paired
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.peft.adapters import load_for_inference
from thinkrl.rollouts.config import RolloutConfig, asked_by_rollout
from thinkrl.sampling.sampler import Sampler
from thinkrl.utils.errors import InputError
from thinkrl.utils.imports import import_object
from thinkrl.utils.logging import logger

TRAINING_SECTIONS = frozenset(
    {
        "format_version",
        "model",
        "algorithm",
        "data",
        "rewards",
        "rollout",
        "step_scorer",
        "peft",
        "train",
        "library_versions",
    }
)
"""The keys of `thinkrl.Config`."""


class CommandConfig(Settings):
    """The sections that every command that samples reads. A subclass adds its own."""

    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    """Only `seed` and `max_tokens_per_microbatch` are read."""
    run: Path | None = None
    """The run whose held-out rows `data.eval: auto` means. `--config RUN` sets it."""

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Validate a plain dict, passing over the sections that only training reads."""
        unread = TRAINING_SECTIONS - cls.model_fields.keys()
        return cls.parse({k: v for k, v in values.items() if k not in unread and v is not None})


def trained_model(model: ModelConfig) -> ModelConfig:
    """Return the settings with a run folder replaced by the model that it trained."""
    path, run = Path(model.name).expanduser(), run_of_model(model.name)
    if run == path:
        return model.model_copy(update={"name": str(model_folder(path))})
    if run is not None:
        check_saved_model(path)
    return model


def open_to_sample(settings: ModelConfig, config: CommandConfig) -> ModelSource:
    """Open a model for `load_sampler`."""
    return open_to_answer(settings, _asked_by(config))


def open_to_answer(settings: ModelConfig, asked: Asked) -> ModelSource:
    """Open a model for a job that samples from it, and refuse one that writes no text."""
    model = open_paired(settings, asked)
    if model.head_kind != "language":
        raise InputError(
            f"{settings.name} is a classifier or a reward model, which cannot answer. To measure "
            "it, run thinkrl eval on its run without rewards or rollout settings."
        )
    return model


def load_sampler(model: ModelSource, config: CommandConfig) -> Sampler:
    """Load a model for inference, with any adapter, and return a sampler of it."""
    check_pairing(model, _asked_by(config))
    sampler: Sampler = import_object(model.family.sampler)(
        load_policy_to_sample(model),
        model.tokenizer,
        max_concurrent=config.rollout.max_concurrent,
        max_tokens=config.train.max_tokens_per_microbatch,
    )
    return sampler


def load_policy_to_sample(model: ModelSource) -> TransformerPolicy:
    """Load a model for inference, with any adapter, as the policy of its family."""
    settings = model.settings
    logger.info(f"Loading {settings.name} on {model.device}.")
    return model.family.make_policy(
        load_for_inference(model), model, fast_path=settings.fast_path, compile=settings.compile
    )


def _asked_by(config: CommandConfig) -> Asked:
    return {**asked_by_rollout(config.rollout), "vllm": None}


def recorded_settings(config: CommandConfig) -> dict[str, Any]:
    """Return the config with its defaults, which a later release or another day might change."""
    settings = config.model_dump(mode="json", fallback=repr)
    data = settings["data"]
    data["template_date"] = data["template_date"] or date.today().isoformat()
    if (
        "eval_rows" not in config.data.model_fields_set
        and (data["eval"] or {}).get("path") != "auto"
    ):
        # Once set, it would limit a named data set.
        del data["eval_rows"]
    return settings
