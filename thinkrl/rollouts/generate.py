"""`thinkrl.generate`: completions outside training, with the model and settings of a config."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from thinkrl.data.readers.layouts import without_aliases
from thinkrl.data.readers.sources import read_sources
from thinkrl.data.records import Episode, Row, Task, row_id
from thinkrl.data.splits import usable_rows
from thinkrl.models.config import ModelConfig
from thinkrl.rollouts.base import Groups, Rollout, Seeds, episode_seeds
from thinkrl.rollouts.command_config import CommandConfig, recorded_settings, trained_model
from thinkrl.rollouts.inference import open_runner
from thinkrl.rollouts.runner import RolloutRequest, Runner
from thinkrl.rollouts.stored_episodes import restore_groups, store_groups
from thinkrl.utils.digests import digest_of_job
from thinkrl.utils.errors import InputError
from thinkrl.utils.output import PartialRows
from thinkrl.utils.seeding import derive_seed

_TASKS_AT_A_TIME = 256
_Part = tuple[Sequence[Task], Seeds]


class GenerationConfig(CommandConfig):
    """The sections of a config that generation reads."""

    model: ModelConfig


def sample_completions(
    values: Mapping[str, Any],
    prompts: Sequence[str],
    samples_per_prompt: int,
    images: Sequence[str],
    out: Path | None,
) -> Iterator[Episode]:
    """Do the work of `thinkrl.generate`. All prompts are checked before the model loads."""
    config = GenerationConfig.from_mapping(values)
    config = config.model_copy(update={"model": trained_model(config.model)})
    data = config.data
    if images and not prompts:
        raise InputError("--image goes with --prompt. A data set names its images in a column.")
    shown = {"images": list(images)} if images else {}
    rows = [Row({"prompt": text, **shown}, "--prompt") for text in prompts]
    if prompts:
        data = data.for_bare_prompts()
    else:
        rows = list(read_sources(data.eval_sources, "eval"))
    with ExitStack() as cleanup:
        rollout, runner = open_runner(config.model, config, cleanup)
        tasks = [task for _, task in usable_rows(rows, rollout.renderer)]
        yield from _generate(config, rollout, runner, tasks, samples_per_prompt, out)


def _generate(
    config: GenerationConfig,
    rollout: Rollout,
    runner: Runner,
    tasks: Sequence[Task],
    samples_per_prompt: int,
    out: Path | None,
) -> Iterator[Episode]:
    def answer(part: Sequence[Task], seeds: Seeds) -> Groups:
        return runner.run(RolloutRequest(rollout, part, config.rollout.params(), seeds))

    parts = _parts(tasks, config.train.seed, samples_per_prompt)
    if out is None:
        yield from (episode for part in parts for group in answer(*part) for episode in group)
        return
    settings = recorded_settings(config) | {"train": [config.train.seed, samples_per_prompt]}
    fingerprint = digest_of_job(settings, ((row_id(t.row), t.prompt_ids) for t in tasks))
    with PartialRows(out).claim() as kept:
        done = {line["task"]: line["episodes"] for line in kept.resume(fingerprint)}
        with kept.finishing() as write:
            for episode in _complete_the_rest(parts, answer, done, kept):
                write(completed_row(episode))
                yield episode


def _parts(tasks: Sequence[Task], seed: int, samples_per_prompt: int) -> Iterator[_Part]:
    for start in range(0, len(tasks), _TASKS_AT_A_TIME):
        part = tasks[start : start + _TASKS_AT_A_TIME]
        own = derive_seed(seed, "generate", start)
        yield part, episode_seeds(own, len(part), samples_per_prompt)


def _complete_the_rest(
    parts: Iterator[_Part],
    complete: Callable[[Sequence[Task], Seeds], Groups],
    done: dict[int, Any],
    kept: PartialRows,
) -> Iterator[Episode]:
    """Yield every task's episodes: those stored in `done`, or else new ones, which are kept."""
    for number, (tasks, seeds) in enumerate(parts):
        start = number * _TASKS_AT_A_TIME
        stored = [done.pop(start + i, None) for i in range(len(tasks))]
        groups = {i: restore_groups(s, [tasks[i]])[0] for i, s in enumerate(stored) if s}
        if rest := [i for i in range(len(tasks)) if i not in groups]:
            new = complete([tasks[i] for i in rest], [seeds[i] for i in rest])
            groups |= zip(rest, new, strict=True)
            kept.add(
                {"task": start + i, "episodes": store_groups([groups[i]], [tasks[i]])} for i in rest
            )
        yield from (episode for i in range(len(tasks)) for episode in groups[i])


def completed_row(episode: Episode) -> dict[str, Any]:
    """Return an episode's row with its completion. As in TRL, one of several turns is messages."""
    return {
        **without_aliases(episode.task.row.columns),
        "completion": episode.turns if len(episode.turns) > 1 else episode.completion,
        "completion_ids": episode.completion_ids,
        "status": episode.status,
    }
