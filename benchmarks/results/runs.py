"""What the scripts of results share: quiet runs, and the controls that they are compared with."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import thinkrl

Settings = dict[str, Any]


def train(
    config: Settings, seed: int, folder: Path, *changes: Settings, callbacks: Sequence[Any] = ()
) -> thinkrl.TrainResult:
    """Train without checkpoints. `changes` are overrides, of which later ones win."""
    overrides = {"train.seed": seed, "train.output_dir": folder, "train.save_every": None}
    for change in changes:
        overrides |= change
    return thinkrl.train(config, overrides, progress=False, callbacks=callbacks)


def accuracy(config: Settings, model: Path, out: Path) -> float:
    """Return a model's greedy reward on the config's held-out rows."""
    summary = thinkrl.evaluate(config, {"rollout.temperature": 0}, model=model, out=out)
    return summary["figures"]["reward"]["mean"]


def against_more_sft(
    recipe: str, methods: dict[str, Settings], seed: int, folder: Path
) -> dict[str, float]:
    """Run a recipe's warm-up, each method after it, and SFT on as many completions in its place.

    SFT runs once on the warm-up's own rows, and once with the answers to all of RL's prompts.
    """
    sft, rl = {"extends": f"recipes/{recipe}_sft"}, {"extends": f"recipes/{recipe}"}
    warm = train(sft, seed, folder / "warm_up").model_dir
    config, start = thinkrl.load_config(rl), {"model.name": warm}
    size = config.rollout.prompts_per_step * config.rollout.samples_per_prompt
    budget = {"train.steps": config.train.steps, "train.batch_size": size}
    figures, budget = {}, budget | {"model.from_scratch": None}
    for name, rows in (("more SFT", {}), ("SFT on all", {"data.train.limit": None})):
        more = train(sft, seed, folder / name, start, budget, rows)
        figures[name] = accuracy(rl, more.model_dir, folder / f"{name}, evaluated")
    for name, change in methods.items():
        result = train(rl, seed, folder / name, start, change)
        figures["warm-up"] = result.eval_before["eval/reward"]
        figures[name] = result.eval_after["eval/reward"]
    return figures | differences(figures, list(methods), "more SFT")


def differences(figures: dict[str, float], names: Sequence[str], control: str) -> dict[str, float]:
    """Return each figure less the control's, so that their intervals are paired by seed."""
    return {f"{name} less {control}": figures[name] - figures[control] for name in names}
