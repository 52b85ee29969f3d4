"""The learning rate as a function of the step, so that there is no state to save."""

import math

from thinkrl.config.train import TrainConfig


def learning_rate_factor(step: int, config: TrainConfig) -> float:
    """Return the share of the peak learning rate at `step`, counted from 1. It is never 0."""
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    progress = (step - config.warmup_steps - 1) / (config.steps - config.warmup_steps)
    remaining = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }[config.lr_schedule]
    return config.min_lr_ratio + (1 - config.min_lr_ratio) * remaining
