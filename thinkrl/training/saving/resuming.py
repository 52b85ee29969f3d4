"""Fitting the config of a resumed run to what is stored in its folder."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from thinkrl.config.run_layout import CHECKPOINTS, CONFIG, LOGS, MLFLOW_ID, WANDB_ID
from thinkrl.config.runs import checkpoint_value, stored_config
from thinkrl.config.stored import is_folder
from thinkrl.config.yaml_text import parse_yaml
from thinkrl.data.config import DataConfig
from thinkrl.engine.config import OptimizerChoice
from thinkrl.training.fingerprints.inputs import WEIGHTS, read_fingerprints
from thinkrl.training.schema import Config
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger
from thinkrl.utils.secrets import hide_secrets

# A resumed run may change anything else, and is told what it changed. These decide what the saved
# weights, the reference and the position in the data mean.
_FIXED = (
    "model.special_tokens",
    "peft",
    "algorithm.name",
    "algorithm.critic_model",
    "algorithm.share_trunk",
    "optimizer.name",
    "optimizer.weights",
    "optimizer.rounding",
    "data.train",
    "data.shuffle",
    "data.streaming",
    "train.seed",
)
# These may change if the run has a fingerprint of the weights, which then have to be the same.
_LOCATION = ("model.name", "model.revision")
# Users choose the keys of these.
_FREE_FORM = (
    *("data.columns", "data.train.columns", "data.eval.columns", "data.chat_template_options"),
    *("algorithm.loss", "peft.options"),
)
_STORED_IF_SET = (
    *("teacher", "callbacks", "model.tokenizer", "train.epochs", "train.early_stopping"),
    *("peft.use_rslora", "peft.modules_to_save", "peft.options"),
    *("data.curriculum", "data.train.columns", "data.eval.columns"),
    *("rollout.min_p", "rollout.method", "rollout.agent", "rollout.deterministic"),
)


def with_earlier_defaults(config: Config) -> Config:
    """Keep the defaults that followed from the run's first length, such as a critic's warm-up.

    Otherwise, raising `train.steps` could freeze a policy that is learning already. The rows are
    rendered as they were, too, and a run from before router replay goes on without it.
    """
    whole = _own_config(config.train.output_dir.expanduser())
    stored, data = whole["algorithm"], whole.get("data", {})
    keys = data.keys() & {"context", "template_date"} - config.data.model_fields_set
    rendering = DataConfig.parse({key: data[key] for key in keys}).model_dump(include=keys)
    defaults = type(config.algorithm).model_construct()
    earlier = {
        key: stored[key]
        for key, value in defaults.for_run_of(config.train.steps)
        if key in stored and getattr(defaults, key) != value == getattr(config.algorithm, key)
    }
    algorithm = config.algorithm.model_copy(update=earlier)
    sections = {"algorithm": algorithm, "data": config.data.model_copy(update=rendering)}
    if config.is_online and "router_replay" not in config.rollout.model_fields_set:
        replay = {"router_replay": (whole.get("rollout") or {}).get("router_replay", False)}
        sections["rollout"] = config.rollout.model_copy(update=replay)
    return config.model_copy(update=sections)


def with_saved_adapter(config: Config, run: Path) -> Config:
    """Fit `peft` to a run's checkpoints: its default targets depend on the run's release."""
    if config.peft is None or not (tensors := checkpoint_value(run, "*.index.json", "weight_map")):
        return config
    own = (name for name in tensors if "/policy." in name)
    return config.model_copy(update={"peft": config.peft.for_checkpoint(own)})


def check_changes(folder: Path, settings: Mapping[str, Any]) -> None:
    """Name the settings that differ from the stored ones.

    Raises:
        InputError: The folder holds no run, or one that these settings cannot resume.
    """
    # The default optimiser is left out of both.
    default = {"optimizer": OptimizerChoice().model_dump()}
    stored = default | hide_secrets(_own_config(folder))
    changes = {
        key: f"{key} was {before!r} and is now {after!r}"
        for key, before, after in _differences(stored, {**default, **settings})
        if key != "train.output_dir"
    }
    refused = _FIXED if read_fingerprints(folder).get(WEIGHTS) else (*_FIXED, *_LOCATION)
    if fixed := [text for key, text in changes.items() if key.startswith(refused)]:
        raise InputError(
            f"Cannot resume {folder}: {'; '.join(fixed)}. "
            f"Use --config {folder / CONFIG}, or start a new run with train.output_dir=FOLDER."
        )
    if changes:
        logger.warning(f"Resuming with a changed config: {'; '.join(changes.values())}.")


def detach_from_original(folder: Path) -> None:
    """See that a copy of a run writes neither to the original's logs nor to its trackers' runs."""
    for log in (folder / name for name in LOGS):
        if log.is_file() and (log.is_symlink() or log.stat().st_nlink > 1):
            shutil.copyfile(log, log.with_name(f".{log.name}.copy")).replace(log)
    written = parse_yaml((folder / CONFIG).read_text(encoding="utf-8"), str(folder / CONFIG))
    original = written.get("train", {}).get("output_dir", folder)
    for name in () if is_folder(original, folder) else (WANDB_ID, MLFLOW_ID):
        if (Path(original).expanduser() / name).is_file():
            (folder / name).unlink(missing_ok=True)


def _own_config(folder: Path) -> dict[str, Any]:
    stored = stored_config(folder)
    if not {"library_versions", "algorithm"} <= stored.keys():
        if any((folder / name).exists() for name in (CHECKPOINTS, *LOGS)):
            raise InputError(
                f"Cannot resume {folder}: its {CONFIG} is missing, or is not the run's own. "
                "Restore that file, or start again with another train.output_dir."
            )
        raise InputError(
            f"There is no run to resume in {folder}. "
            "Check train.output_dir, or leave out --resume to start one."
        )
    return stored


def _differences(before: Any, after: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    if not (isinstance(before, Mapping) and isinstance(after, Mapping)):
        if before != after:
            yield key, before, after
        return
    # A key that only one side has is a setting of another release, unless it is one of these.
    names = (
        name
        for name in {**before, **after}
        if (name in before and name in after) or _may_be_absent(key, name)
    )
    for name in names:
        yield from _differences(before.get(name), after.get(name), f"{key}.{name}".lstrip("."))


def _may_be_absent(section: str, name: str) -> bool:
    return section.startswith(_FREE_FORM) or f"{section}.{name}".lstrip(".") in _STORED_IF_SET
