"""`thinkrl eval --depths`: one evaluation for each number of loops of a looped model."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from thinkrl.config.files import with_overrides
from thinkrl.evaluation.config import EvalConfig
from thinkrl.evaluation.evaluate import evaluate_rows, settings_of
from thinkrl.evaluation.folder import ROWS, SUMMARY, write_summary
from thinkrl.evaluation.rows import SplitFinder
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.looped.family import LoopedFamily
from thinkrl.utils.errors import InputError
from thinkrl.utils.output import claim_output


def evaluate_depths(
    values: dict[str, Any], depths: str, out: Path, baseline: Path | None, split_of: SplitFinder
) -> dict[str, Any]:
    """Evaluate into `out/depth-N` for each depth N, and return the summaries under `depths`.

    `depths` is numbers between commas, or `all` for 1 up to the model's own depth. If the baseline
    was evaluated by depth too, equal depths are compared.
    """
    config = EvalConfig.from_mapping(values)
    chosen = _parse(depths, _own_depth(config))
    # Greedy decoding lowers this, and would otherwise say so again at each depth.
    group_size = {"rollout.samples_per_prompt": config.rollout.samples_per_prompt}
    baselines = {depth: baseline and _baseline_at(baseline, depth) for depth in chosen}
    summaries = {}
    with claim_output(out, ["depth-*", f".{SUMMARY}.partial"]):
        for depth, earlier in baselines.items():
            own = with_overrides(values, {**group_size, "model.looped.depth": depth})
            summaries[depth] = _evaluate_once(own, out / f"depth-{depth}", earlier, split_of)
        write_summary(out, {"depths": summaries})
    return {"depths": summaries}


def _evaluate_once(
    values: dict[str, Any], out: Path, baseline: Path | None, split_of: SplitFinder
) -> dict[str, Any]:
    """Return the summary of a depth that an interrupted call has finished, or else evaluate it."""
    if (out / ROWS).is_file():
        with suppress(OSError, ValueError, KeyError, TypeError):
            summary: dict[str, Any] = json.loads((out / SUMMARY).read_bytes())
            day = {"data.template_date": summary["settings"]["data"]["template_date"]}
            settings = settings_of(EvalConfig.from_mapping(with_overrides(values, day)))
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
    if not ((folder := baseline / f"depth-{depth}") / SUMMARY).is_file():
        raise InputError(f"--baseline: {baseline} lacks depth {depth}. Leave it out of --depths.")
    return folder
