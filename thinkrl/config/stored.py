"""The config that a run stores, and what it means when it is read again."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from thinkrl.config.run_layout import CHECKPOINTS, CONFIG, FINGERPRINTS, INPUTS, LOGS, MODEL


def as_read_from(path: Path, values: dict[str, Any]) -> dict[str, Any]:
    """Return the values of a config file. A run's own names the folder that it is in now."""
    if "library_versions" not in values:
        return values
    values, folder, train = without_idle_correction(values), path.parent, values.get("train")
    marks = (*LOGS, FINGERPRINTS, CHECKPOINTS, MODEL)
    is_in_run = path.name == CONFIG and any((folder / name).exists() for name in marks)
    if is_in_run and (folder / INPUTS).is_dir():
        values = _with_own_inputs(values, (folder / INPUTS).absolute())
    if is_in_run and isinstance(train, Mapping) and not is_folder(train.get("output_dir"), folder):
        return {**values, "train": {**train, "output_dir": str(folder)}}
    return values


def _with_own_inputs(value: Any, inputs: Path) -> Any:
    """The inputs that were passed from Python move with their run."""
    if isinstance(value, dict):
        return {key: _with_own_inputs(item, inputs) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_own_inputs(item, inputs) for item in value]
    own = (
        re.fullmatch(rf"/.*/{INPUTS}/(\w+-[0-9a-f]{{12}}(/[\w.]+)?)", value)
        if isinstance(value, str)
        else None
    )
    return str(inputs / own[1]) if own and (inputs / own[1]).exists() else value


def is_folder(name: Any, folder: Path) -> bool:
    """Return whether a setting names this folder."""
    return Path(str(name)).expanduser().resolve() == folder.resolve()


def without_idle_correction(values: dict[str, Any]) -> dict[str, Any]:
    """Leave out a `mismatch_correction` that is null only because the sampler called for none.

    With another sampler, the null would pass for the user's choice, and beat the default.
    """
    algorithm, rollout = values.get("algorithm"), values.get("rollout")
    if not (isinstance(algorithm, Mapping) and isinstance(rollout, Mapping)):
        return values
    has_logprobs = rollout.get("sampler") == "vllm" and rollout.get("repetition_penalty", 1) == 1
    if algorithm.get("mismatch_correction") or has_logprobs:
        return values
    kept = {key: value for key, value in algorithm.items() if key != "mismatch_correction"}
    return {**values, "algorithm": kept}
