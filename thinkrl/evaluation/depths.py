"""`thinkrl eval --depths`: one evaluation for each number of loops of a looped model."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from thinkrl.config.files import read_config
from thinkrl.evaluation.config import EvalConfig
from thinkrl.evaluation.evaluate import evaluate_rows, settings_of
from thinkrl.evaluation.folder import ROWS, SUMMARY, making_folder
from thinkrl.evaluation.rows import SplitFinder
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.looped.family import LoopedFamily
from thinkrl.utils.errors import InputError
from thinkrl.utils.files import explaining_writes, write_atomically


def evaluate_depths(
    values: Mapping[str, Any], depths: str, out: Path, baseline: Path | None, split_of: SplitFinder
) -> dict[str, Any]:
    """Evaluate into `out/depth-N` for each depth N, and return the summaries under `depths`.

    Args:
        values: A config as a plain dict.
        depths: Numbers between commas, or `all` for 1 up to the model's own depth.
        out: A new or empty folder, or that of an unfinished call.
        baseline: An earlier evaluation. If it was one by depth, equal depths are compared.
        split_of: Gives the split of a run that the config names.

    Raises:
        InputError: A fault in the input. Where possible, it is found before the model loads.
    """
    config = EvalConfig.from_mapping(values)
    chosen = _parse(depths, _own_depth(config))
    # Greedy decoding lowers this, and would otherwise say so again at each depth.
    values = read_config(values, {"rollout.samples_per_prompt": config.rollout.samples_per_prompt})
    baselines = {depth: baseline and _baseline_at(baseline, depth) for depth in chosen}
    with making_folder(out, ["depth-*", f".{SUMMARY}.partial"]):
        summaries = {
            depth: _evaluate_once(
                read_config(values, {"model.looped.depth": depth}),
                _folder_of(out, depth),
                baselines[depth],
                split_of,
            )
            for depth in chosen
        }
    summary = {"depths": summaries}
    with explaining_writes(out / SUMMARY):
        write_atomically(out / SUMMARY, json.dumps(summary, indent=2) + "\n")
    return summary


def _evaluate_once(
    values: Mapping[str, Any], out: Path, baseline: Path | None, split_of: SplitFinder
) -> dict[str, Any]:
    """Return the summary of a depth that an interrupted call has finished, or else evaluate it."""
    if (out / ROWS).is_file():
        with suppress(OSError, ValueError, KeyError, TypeError):
            summary: dict[str, Any] = json.loads((out / SUMMARY).read_bytes())
            day = {"data.template_date": summary["settings"]["data"]["template_date"]}
            settings = settings_of(EvalConfig.from_mapping(read_config(values, day)))
            compared = summary.get("comparison", {}).get("baseline")
            if (summary["settings"], compared) == (settings, baseline and str(baseline)):
                return summary
    return evaluate_rows(values, out, baseline, split_of)


def _own_depth(config: EvalConfig) -> int:
    if config.model is None:
        raise InputError("--depths cannot set the depth of a chat server's model. Use --model.")
    architecture = ModelSource.open(config.model).architecture
    if not LoopedFamily.accepts(architecture):
        raise InputError(f"--depths needs a looped model, and {config.model.name} is not one.")
    return int(architecture.depth)


def _parse(depths: str, own_depth: int) -> list[int]:
    if depths == "all":
        return list(range(1, own_depth + 1))
    parts = [part.strip() for part in depths.split(",")]
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise InputError(f"--depths is '{depths}'. Give all, or numbers from 1 up, such as 1,2,4.")
    return sorted(set(map(int, parts)))


def _baseline_at(baseline: Path, depth: int) -> Path:
    if not any(baseline.glob("depth-*")):
        return baseline
    if not (_folder_of(baseline, depth) / SUMMARY).is_file():
        raise InputError(f"--baseline: {baseline} lacks depth {depth}. Leave it out of --depths.")
    return _folder_of(baseline, depth)


def _folder_of(evaluation: Path, depth: int) -> Path:
    return evaluation / f"depth-{depth}"
