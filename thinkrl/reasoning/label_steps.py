"""`thinkrl.label_steps`: from a config to rows with model-made labels, a few problems at a time."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from thinkrl.data.records import Task
from thinkrl.evaluation.rows import SplitFinder, training_rows
from thinkrl.reasoning.batching import run_together
from thinkrl.reasoning.explorer import Explorer
from thinkrl.reasoning.labelling import Labelled
from thinkrl.reasoning.runtime import ReasoningConfig, open_search
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger
from thinkrl.utils.memory import explaining_memory
from thinkrl.utils.output import PartialRows
from thinkrl.utils.seeding import derive_seed

_PROBLEMS_AT_A_TIME = 16
# Rollouts and tokens count all that was sampled, the solutions themselves included.
_TOTALS = ("problems", "rows", "labels", "rollouts", "tokens")


def write_labels(values: Mapping[str, Any], out: Path, split_of: SplitFinder) -> dict[str, int]:
    """Label solutions to the training rows, after any that an interrupted call has done."""
    config = ReasoningConfig.from_mapping(values)
    if config.rollout.temperature == 0:
        raise InputError("At rollout.temperature=0 all rollouts are the same. Use about 0.7.")
    if config.rollout.thinking_budget is not None:
        raise InputError("Labelling does not apply rollout.thinking_budget. Set it to null.")
    with PartialRows(out).claim() as kept, ExitStack() as cleanup:
        context, runner = open_search(config, cleanup)
        tasks = context.tasks(training_rows(config, config.model, context.renderer, split_of))
        for task in tasks:
            if context.problem.is_correct(task, ()) is None:
                raise InputError(f"{task.row.place} has no reference answer. Remove it.")
        kept.resume(_fingerprint(config, tasks), _TOTALS)
        for start in range(kept.totals["problems"], len(tasks), _PROBLEMS_AT_A_TIME):
            part = tasks[start : start + _PROBLEMS_AT_A_TIME]
            explorers = [context.explorer(t, i) for i, t in enumerate(part, start)]
            with explaining_memory("sampling or scoring"):
                found = run_together([config.labelling.run(e) for e in explorers], runner.sampler)
            _add(kept, explorers, found, config)
            logger.info(f"Labelled {start + len(part)} of {len(tasks)} problems.")
        kept.finish()
    return kept.totals


def _fingerprint(config: ReasoningConfig, tasks: Sequence[Task]) -> int:
    """Unlike `digest_of_job`, this matches what release 0.1.0 stored for an unfinished output."""
    settings = [config.model.name, config.labelling, config.problem, config.train.seed]
    settings += [config.rollout.params(), config.rollout.step_separator]
    settings += filter(None, [config.rollout.min_p])
    return derive_seed(repr(settings), *(repr((t.prompt_ids, t.row.columns)) for t in tasks))


def _add(
    kept: PartialRows,
    explorers: Sequence[Explorer],
    found: Sequence[list[Labelled]],
    config: ReasoningConfig,
) -> None:
    source = {"labelled_by": f"model:{config.model.name}", "method": config.labelling.name}
    rows = [
        {"prompt": explorer.task.row.columns["prompt"], **solution, **source}
        for explorer, solutions in zip(explorers, found, strict=True)
        for solution in solutions
    ]
    kept.add(
        rows,
        problems=len(explorers),
        rows=len(rows),
        labels=sum(map(_count_labels, found)),
        rollouts=sum(explorer.num_samples for explorer in explorers),
        tokens=sum(explorer.num_tokens for explorer in explorers),
    )


def _count_labels(rows: Sequence[Labelled]) -> int:
    """Count the distinct steps of one problem's solutions that have a label."""
    return len(
        {
            tuple(row["steps"][: index + 1])
            for row in rows
            for index, label in enumerate(row["labels"])
            if label is not None or "first_error" in row
        }
    )
