"""`thinkrl.check`: from a config to the faults that its run would have."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack

from thinkrl.training.checking.data import DataAudit
from thinkrl.training.checking.rehearsal import Rehearsal
from thinkrl.training.checking.result import CheckResult, Item, without_warnings
from thinkrl.training.config.files import ConfigSource, Overrides, load_config
from thinkrl.training.config.schema import Config
from thinkrl.training.distributed.job import Job
from thinkrl.training.pairings import asked_by_run, check_pairing, open_paired
from thinkrl.utils.errors import ThinkRLError
from thinkrl.utils.imports import require_extra
from thinkrl.utils.logging import logger
from thinkrl.utils.ranks import ALONE
from thinkrl.utils.text_files import warn_once

_DIAGNOSES = {
    "cut off": "cut_off",
    "out of turns": "out_of_turns",
    "tools": "failing_tools",
    "no reward": "unscored_rows",
    "flat groups": "flat_rewards",
}


def check(config: ConfigSource, overrides: Overrides = ()) -> CheckResult:
    """Rehearse a run: read all its data, test its model, and take one small step.

    Nothing is written, and no server is sent weights. Rewards are called as in a run.

    Args:
        config: As for `train`.
        overrides: As for `train`.

    Raises:
        InputError: The config itself is not valid. Every other fault is in the result.
    """
    return CheckResult(tuple(rehearse(load_config(config, overrides))))


def rehearse(config: Config) -> Iterator[Item]:
    """Yield each item as soon as it is known. A fault that would stop a run is the last."""
    for item in _items(config):
        if item.status == "warning" and _DIAGNOSES.get(item.name) in config.train.ignore_diagnoses:
            seen = item.text.partition("\n")[0].removesuffix(":")
            yield Item(item.name, "skipped", f"{seen}\nIt is in train.ignore_diagnoses.")
        else:
            yield item


def _items(config: Config) -> Iterator[Item]:
    try:
        for name in config.train.trackers:
            require_extra(name, extra=name)
        is_launched = "WORLD_SIZE" in os.environ
        job = Job.join(config) if is_launched else Job(ALONE, "single")
        if not is_launched and config.train.distributed != "auto":
            text = (
                "One process is rehearsed. To rehearse them all, launch check as you would train."
            )
            yield Item("processes", "skipped", text)
        if not job.ranks.is_main:
            logger.setLevel(logging.ERROR)
        with job.leaving_cleanly(), ExitStack() as cleanup:
            asked = asked_by_run(config, job.strategy)
            model = open_paired(config.model, asked)
            check_pairing(model, asked)
            with without_warnings(), warn_once.collected() as guesses:
                audit = DataAudit(config, model)
            yield from (Item("file", "warning", text) for text in guesses.values())
            yield from audit.items()
            if audit.stops_the_run:
                yield Item("model", "skipped", "It is not loaded until the data can be used.")
                return
            yield from Rehearsal(config, model, job, audit, cleanup).items()
    except ThinkRLError as error:
        yield Item("run", "fault", str(error))
