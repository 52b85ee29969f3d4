"""`thinkrl.check`: from a config to the faults that its run would have."""

import os
from collections.abc import Iterator
from contextlib import ExitStack

from thinkrl.diagnostics.checking.data import DataAudit
from thinkrl.diagnostics.checking.dry_run import DryRun
from thinkrl.diagnostics.checking.result import Item, without_warnings
from thinkrl.engine.ranks import ALONE
from thinkrl.models.compatibility import check_pairing, open_paired
from thinkrl.training.compatibility import asked_by_run
from thinkrl.training.epochs import with_steps
from thinkrl.training.job import Job
from thinkrl.training.schema import Config
from thinkrl.training.trackers import find_tracker
from thinkrl.utils.errors import ThinkRLError
from thinkrl.utils.text_files import warn_once

_DIAGNOSES = {
    "cut off": "cut_off",
    "out of turns": "out_of_turns",
    "tools": "failing_tools",
    "no reward": "unscored_rows",
    "flat groups": "flat_rewards",
}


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
        for entry in config.train.trackers:
            find_tracker(entry)
        for callback in config.callbacks:
            callback.build()
        is_launched = "WORLD_SIZE" in os.environ
        job = Job.join(config) if is_launched else Job(ALONE, "single")
        if not is_launched and config.train.strategy != "auto":
            text = "One process is checked. To check them all, launch check as you would train."
            yield Item("processes", "skipped", text)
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
            config = cleanup.enter_context(with_steps(config))
            yield from DryRun(config, model, job, audit, cleanup).items()
    except ThinkRLError as error:
        yield Item("run", "fault", str(error))
