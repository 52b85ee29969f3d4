"""Making a step's updates, to weights that are then thrown away."""

import time
from typing import Any, NamedTuple

import torch

from thinkrl.algorithms.base import Algorithm
from thinkrl.data.batch import Batch
from thinkrl.diagnostics.checking.model import SelfTests
from thinkrl.diagnostics.checking.result import Item
from thinkrl.training.schema import Config
from thinkrl.utils.memory import explaining_memory

# A ratio of e on every token, where PPO's clip allows 1.2.
_WILD_MOVE = 1.0


class Updated(NamedTuple):
    """The verdict on the updates, and the seconds that they took."""

    item: Item
    seconds: float


def try_update(
    algorithm: Algorithm[Any], batch: Batch, config: Config, tests: SelfTests
) -> Updated:
    """Update at the peak learning rate: from a few rows, and then, timed, from all of them."""
    settings = config.algorithm
    if config.is_online:
        # Flat groups are skipped, so a weak model's first step is cheaper than its later ones.
        rewards = batch["episode_ids"] % 2 + 1.0
        batch = batch.with_columns(rewards=rewards, truncated=torch.zeros_like(batch["truncated"]))
    algorithm.num_updates = settings.num_frozen_steps * settings.updates_per_step
    with explaining_memory("updating the weights"):
        # This makes the optimiser's state, which every later update has in memory beside it.
        first = algorithm.training_step(batch.select((batch["group_ids"] < 2).nonzero()[:, 0]))
        movement, started = tests.movement(), time.perf_counter()
        metrics = algorithm.learn(batch)
        seconds = time.perf_counter() - started
    text = (
        f"The gradient's norm is {first['grad_norm']:.3g}, and one update moves the scores by "
        f"{movement:.2g} per token."
    )
    rate = f"algorithm.learning_rate, which is {settings.learning_rate:g}."
    if first["skipped_updates"]:
        text = "The loss or the gradient is not finite, so updates would be skipped."
        return Updated(Item("update", "fault", f"{text} Try model.dtype=float32."), seconds)
    if metrics["skipped_updates"] or (config.is_online and not movement <= _WILD_MOVE):
        text += f"\nThat is likely to wreck the model. Lower {rate}"
        return Updated(Item("update", "warning", text), seconds)
    if not first["grad_norm"]:
        text += "\nThese rows give no gradient, so nothing shows that the model can learn."
        return Updated(Item("update", "warning", text), seconds)
    if not movement:
        return Updated(Item("update", "fault", f"{text}\nRaise {rate}"), seconds)
    return Updated(Item("update", "ok", text), seconds)
