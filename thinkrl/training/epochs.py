"""Turning `train.epochs` into a number of steps."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from thinkrl.data.mixing import MixedLoader
from thinkrl.data.split_record import SplitRecord
from thinkrl.models.compatibility import open_paired
from thinkrl.training.compatibility import asked_by_run
from thinkrl.training.run_split import split_again
from thinkrl.training.schema import Config
from thinkrl.utils.logging import logger


@contextmanager
def with_steps(config: Config, record: SplitRecord | None = None) -> Iterator[Config]:
    """Yield the config with the steps that its epochs take, if it has any.

    The rewards and the schedule need that number before the run opens its rows, so they are read
    here first. In the block, what reading them has said is not said again.
    """
    if (epochs := config.train.epochs) is None:
        yield config
        return
    said: Counter[str] = Counter()
    is_counting = True

    def is_new(message: logging.LogRecord) -> bool:
        said[text := message.getMessage()] += 1 if is_counting else -1
        return is_counting or said.pop(text) < 0

    logger.addFilter(is_new)
    try:
        on_cpu = config.model.model_copy(update={"device": "cpu"})
        model = open_paired(on_cpu, asked_by_run(config, "single"))
        loader = split_again(config, model, record).train
        num_rows, is_counting = loader.num_rows or 0, False
        per_step = config.rollout.prompts_per_step if config.is_online else config.train.batch_size
        steps = max(1, math.ceil(round(epochs * num_rows / per_step, 6)))
        logger.info(
            f"train.epochs={epochs:g}: {num_rows:,} rows, {per_step} a step, end at step {steps:,}."
        )
        if isinstance(loader, MixedLoader):
            passes = (f"{name} {epochs * own:.2g}" for name, own in loader.passes_per_epoch.items())
            logger.info(f"The passes over each source are: {', '.join(passes)}.")
        yield config.for_run_of(steps)
    finally:
        logger.removeFilter(is_new)
