"""All the fingerprints of a run, and comparing them with those in its folder."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from thinkrl.config.run_layout import FINGERPRINTS, TEMPLATE
from thinkrl.config.runs import missing_files
from thinkrl.data.config import BUILTIN_PREFIX
from thinkrl.data.splits import Splits
from thinkrl.engine.config import BUILT_IN_OPTIMIZERS
from thinkrl.models.loading.fingerprint import local_folder, weights_fingerprint
from thinkrl.models.loading.source import ModelSource
from thinkrl.registry import (
    ALGORITHM_REGISTRY,
    ENVIRONMENT_REGISTRY,
    REWARD_REGISTRY,
    ROLLOUT_REGISTRY,
    STEP_SCORER_REGISTRY,
    TASK_REGISTRY,
)
from thinkrl.training.fingerprints.code import code_fingerprints
from thinkrl.training.fingerprints.rows import data_fingerprints
from thinkrl.training.schema import Config
from thinkrl.utils.digests import digest_of, digest_of_file
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger

Fingerprints = dict[str, dict[str, str]]
"""For each input, such as `data.train`, the hash of each of its parts."""

WEIGHTS = "weights"
"""The input that a run starts from: the `base` model's weights, and any saved `adapter`'s."""

_MODEL_FILES = ("config.json", "generation_config.json", "adapter_config.json")
_MOST_PARTS_NAMED = 8
_DECIDES_EVALUATION = (
    "data.eval",
    "rewards",
    "teacher",
    "rollout.environment",
    "rollout.method",
    "rollout.agent",
)


def model_fingerprints(model: ModelSource) -> Fingerprints:
    """Hash the model that a run starts from. A hub model has weights only once it is downloaded."""
    folder = local_folder(model.location, model.settings.revision)
    is_saved = model.settings.from_scratch is None
    folders = {"base": folder, "adapter": model.adapter_dir} if is_saved else {}
    weights = {part: found for part, f in folders.items() if (found := weights_fingerprint(f))}
    files = (f / name for f in folders.values() if f for name in _MODEL_FILES)
    parts = {path.name: digest_of_file(path) for path in files if path.is_file()}
    parts["vocabulary"] = digest_of(sorted(model.tokenizer.get_vocab().items()))
    parts["chat template"] = digest_of(model.tokenizer.chat_template)
    return {WEIGHTS: weights, "model": parts}


def run_fingerprints(config: Config, model: ModelSource, splits: Splits[Any]) -> Fingerprints:
    """Hash the rows, users' code, and the models that score. All must have been opened."""
    prints = data_fingerprints(splits, config.data, takes_images=model.processor is not None)
    for key, registry, name, options in _components(config):
        is_registered = isinstance(name, str) and name in registry
        prints[f"the code of {key}"] = code_fingerprints(registry[name] if is_registered else name)
        prints |= _of_options(options, key)
    if (teacher := config.teacher) and teacher.name and teacher.server is None:
        found = weights_fingerprint(local_folder(teacher.name, teacher.revision))
        prints["teacher"] = {WEIGHTS: found} if found else {}
    words = config.rollout.agent.command[1:] if config.rollout.agent else ()
    if files := {word: digest_of_file(Path(word)) for word in words if os.path.isfile(word)}:
        prints["the code of rollout.agent"] = files
    return {key: parts for key, parts in prints.items() if parts}


def evaluation_fingerprint(settings: Mapping[str, Any], inputs: Fingerprints) -> str:
    """Hash what the held-out figure depends on, besides the model."""
    rollout = settings.get("rollout", {})
    limits = [rollout.get(key) for key in ("environment", "max_new_tokens", "max_turns")]
    limits += [rollout[key] for key in ("method", "agent") if key in rollout]
    limits += [settings["teacher"]] if "teacher" in settings else []
    read = {key: v for key, v in inputs.items() if any(n in key for n in _DECIDES_EVALUATION)}
    return digest_of([settings.get("rewards"), limits, read])


def read_fingerprints(run: Path) -> Fingerprints:
    """Return those of a run folder. The first release stored none."""
    try:
        stored = json.loads((run / FINGERPRINTS).read_bytes())
        return {key: dict(parts) for key, parts in stored.items()}
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{run / FINGERPRINTS} is damaged. Restore it, or delete it.") from error


def check_weights(run: Path, model: ModelSource, current: Fingerprints) -> None:
    """Refuse other weights than the run started from: frozen ones and the reference are reread."""
    stored = read_fingerprints(run).get(WEIGHTS)
    if stored and "base" in current[WEIGHTS] and stored != current[WEIGHTS]:
        is_base = stored.get("base") != current[WEIGHTS]["base"]
        raise InputError(
            f"The weights of '{model.location if is_base else model.settings.name}' are not those "
            f"that {run} started from, and its checkpoints build on them. Put that model back, or "
            "name it with model.name and, for the hub, model.revision. To use these weights all "
            f"the same, delete {run / FINGERPRINTS}."
        )


def name_changes(run: Path, current: Fingerprints) -> None:
    """Warn of each input that is not as the run last read it."""
    stored, changes = read_fingerprints(run), []
    if not stored:
        logger.info(f"{run} has no {FINGERPRINTS}, so its inputs are taken to be unchanged.")
    for key in filter(stored.__contains__, current):
        before, after = stored[key], current[key]
        if parts := [part for part in before | after if before.get(part) != after.get(part)]:
            changes.append(f"{key} ({', '.join(parts[:_MOST_PARTS_NAMED])})")
    if changes:
        logger.warning(f"These inputs have changed since {run} read them: {'; '.join(changes)}.")


def check_model(run: Path, model: ModelSource) -> None:
    """Compare a model that has been loaded with the one that a run started from."""
    current = model_fingerprints(model)
    check_weights(run, model, current)
    name_changes(run, current)
    for name in sorted({FINGERPRINTS, TEMPLATE}.intersection(missing_files(run))):
        logger.warning(f"{run / name} is missing, so the model may not be as it was trained.")


def _components(config: Config) -> Iterator[tuple[str, Mapping[str, Any], Any, Mapping[str, Any]]]:
    """Yield the key, the registry, the name and the options of each."""
    yield "algorithm", ALGORITHM_REGISTRY, config.algorithm.name, dict(config.algorithm)
    if config.optimizer.name not in BUILT_IN_OPTIMIZERS:
        yield "optimizer", {}, config.optimizer.name, {}
    for source in config.data.train_sources:
        if source.path.startswith(BUILTIN_PREFIX):
            key = f"data.train ({source.name})" if source.name else "data.train"
            yield key, TASK_REGISTRY, source.path.removeprefix(BUILTIN_PREFIX), {}
    if not config.is_online:
        return
    for index, reward in enumerate(config.rewards):
        yield f"rewards.{index}", REWARD_REGISTRY, reward.name, reward.model_extra or {}
    if world := config.rollout.environment:
        yield "rollout.environment", ENVIRONMENT_REGISTRY, world.name, world.model_extra or {}
    if (agent := config.rollout.agent) and agent.name:
        yield "rollout.agent", {}, agent.name, agent.model_extra or {}
    if method := config.rollout.method:
        yield "rollout.method", ROLLOUT_REGISTRY, method.name, method.model_extra or {}
    if scorer := config.step_scorer:
        yield "step_scorer", STEP_SCORER_REGISTRY, scorer.name, scorer.model_extra or {}


def _of_options(options: Mapping[Any, Any], section: str) -> Fingerprints:
    """Hash the options that name a model, or code such as a tool."""
    prints: Fingerprints = {}
    for name, value in options.items():
        key = f"{section}.{name}"
        if isinstance(value, Mapping | list | tuple):
            prints |= _of_options(
                value if isinstance(value, Mapping) else dict(enumerate(value)), key
            )
        elif key.endswith("model") and isinstance(value, str | Path):
            found = weights_fingerprint(local_folder(str(value), options.get("revision")))
            prints[key] = {WEIGHTS: found} if found and not options.get("url") else {}
        elif name != "name" and (callable(value) or _is_import_path(value)):
            prints[f"the code of {key}"] = code_fingerprints(value)
    return prints


def _is_import_path(value: Any) -> bool:
    return isinstance(value, str) and ":" in value and value.rpartition(":")[2].isidentifier()
