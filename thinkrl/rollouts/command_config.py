"""Reading a training config for another command."""

from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any, Self

from thinkrl.config.runs import check_saved_model, model_folder, run_of_model
from thinkrl.config.settings import Settings
from thinkrl.config.train import TrainConfig
from thinkrl.data.config import DataConfig
from thinkrl.models.config import ModelConfig
from thinkrl.rollouts.config import RolloutConfig

TRAINING_SECTIONS = frozenset(
    {
        "format_version",
        "model",
        "algorithm",
        "optimizer",
        "data",
        "rewards",
        "teacher",
        "rollout",
        "step_scorer",
        "peft",
        "train",
        "callbacks",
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


def recorded_settings(config: CommandConfig) -> dict[str, Any]:
    """Return the config with its defaults, which a later release or another day might change."""
    settings = config.model_dump(mode="json", fallback=repr)
    data = settings["data"]
    data["template_date"] = data["template_date"] or date.today().isoformat()
    if "eval_rows" not in config.data.model_fields_set and not config.data.is_eval_auto:
        # Once set, it would limit a named data set.
        del data["eval_rows"]
    return settings
