"""`thinkrl.label_steps`: from a config to rows with model-made labels, a few problems at a time."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from thinkrl.data.records import Task
from thinkrl.evaluation.rows import SplitFinder, training_rows
from thinkrl.reasoning.batching import run_together
from thinkrl.reasoning.explorer import Explorer
from thinkrl.reasoning.labelling import Labelled
from thinkrl.reasoning.runtime import ReasoningConfig, open_search
from thinkrl.utils.errors import InputError
from thinkrl.utils.files import explaining_writes, flush_to_disk, write_atomically
from thinkrl.utils.logging import logger
from thinkrl.utils.memory import explaining_memory
from thinkrl.utils.output import locking
from thinkrl.utils.seeding import derive_seed

FORMAT_VERSION = 1
_PROBLEMS_AT_A_TIME = 16


@dataclass
class Tally:
    """What has been written so far.

    Attributes:
        problems: The problems that are done.
        rows: The solutions that were written.
        labels: The distinct steps in them that have a label.
        rollouts: The sequences that were sampled, the solutions themselves included.
        tokens: The tokens that were generated.
        size: The bytes of the output.
    """

    problems: int = 0
    rows: int = 0
    labels: int = 0
    rollouts: int = 0
    tokens: int = 0
    size: int = 0


def write_labels(values: Mapping[str, Any], out: Path, split_of: SplitFinder) -> Tally:
    """Label solutions to the training rows, after any that an interrupted call has done."""
    config = ReasoningConfig.from_mapping(values)
    if config.rollout.temperature == 0:
        raise InputError("At rollout.temperature=0 all rollouts are the same. Use about 0.7.")
    if config.rollout.thinking_budget is not None:
        raise InputError("Labelling does not apply rollout.thinking_budget. Set it to null.")
    rows_file, progress = (out.with_name(f"{out.name}.{end}") for end in ("partial", "progress"))
    with locking(out), ExitStack() as cleanup:
        context, runner = open_search(config, cleanup)
        tasks = context.tasks(training_rows(config, config.model, context.renderer, split_of))
        for task in tasks:
            if context.problem.is_correct(task, ()) is None:
                raise InputError(f"{task.row.place} has no gold answer to label by. Remove it.")
        fingerprint = _fingerprint(config, tasks)
        tally = _resumed(progress, rows_file, fingerprint)
        while part := tasks[tally.problems : tally.problems + _PROBLEMS_AT_A_TIME]:
            explorers = [context.explorer(t, i) for i, t in enumerate(part, tally.problems)]
            with explaining_memory("sampling or scoring"):
                found = run_together([config.labelling.run(e) for e in explorers], runner.sampler)
            state = {"format_version": FORMAT_VERSION, "fingerprint": fingerprint}
            with explaining_writes(rows_file):
                _append(rows_file, list(zip(explorers, found, strict=True)), config, tally)
                write_atomically(progress, json.dumps(state | {"tally": asdict(tally)}))
            logger.info(f"Labelled {tally.problems} of {len(tasks)} problems.")
        rows_file.replace(out)
        progress.unlink()
    return tally


def _fingerprint(config: ReasoningConfig, tasks: Sequence[Task]) -> int:
    settings = [config.model.name, config.labelling, config.problem, config.train.seed]
    settings += [config.rollout.params(), config.rollout.step_separator]
    return derive_seed(repr(settings), *(repr((t.prompt_ids, t.row.columns)) for t in tasks))


def _resumed(progress: Path, rows_file: Path, fingerprint: int) -> Tally:
    fix = f"Run it as before, or delete {progress} to start again."
    if not progress.is_file():
        return Tally()
    try:
        state = json.loads(progress.read_bytes())
        is_newer = state["format_version"] > FORMAT_VERSION
        tally, is_same = Tally(**state["tally"]), state["fingerprint"] == fingerprint
        is_whole = rows_file.stat().st_size >= tally.size
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"The progress of an earlier call is damaged ({error}). {fix}") from error
    if is_newer:
        raise InputError(f"{progress} was written by a newer release. Upgrade ThinkRL.")
    if not (is_same and is_whole):
        raise InputError(f"An unfinished call had other settings or rows, or lost some. {fix}")
    logger.info(f"Going on after {tally.problems} problems.")
    return tally


def _append(
    path: Path,
    found: Sequence[tuple[Explorer, list[Labelled]]],
    config: ReasoningConfig,
    tally: Tally,
) -> None:
    source = {
        "labelled_by": f"model:{config.model.name}",
        "method": config.labelling.name,
    }
    with path.open("ab") as file:
        # Whatever lies beyond is from problems that were not recorded as done.
        file.truncate(tally.size)
        for explorer, rows in found:
            prompt = explorer.task.row.columns["prompt"]
            file.writelines(
                f"{json.dumps({'prompt': prompt, **row, **source})}\n".encode() for row in rows
            )
            tally.problems += 1
            tally.rows += len(rows)
            tally.labels += _count_labels(rows)
            tally.rollouts += explorer.num_samples
            tally.tokens += explorer.num_tokens
    flush_to_disk(path)
    tally.size = path.stat().st_size


def _count_labels(rows: Sequence[Labelled]) -> int:
    return len(
        {
            tuple(row["steps"][: index + 1])
            for row in rows
            for index, label in enumerate(row["labels"])
            if label is not None or "first_error" in row
        }
    )
