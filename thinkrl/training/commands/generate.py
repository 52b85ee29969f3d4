"""`thinkrl.generate`: answers outside training, with the model and settings of a config."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from thinkrl.data.readers import read_rows
from thinkrl.data.reading.layouts import without_aliases
from thinkrl.data.records import Episode, Row
from thinkrl.data.splits import usable_rows
from thinkrl.environments.rollout import episode_seeds
from thinkrl.models.config import ModelConfig
from thinkrl.peft.adapters import usable_length
from thinkrl.training.commands.shared import (
    CommandConfig,
    load_sampler,
    open_to_sample,
    trained_model,
)
from thinkrl.training.rollouts import make_rollout
from thinkrl.utils.errors import InputError
from thinkrl.utils.seeding import derive_seed

_TASKS_AT_A_TIME = 256


class GenerationConfig(CommandConfig):
    """The sections of a config that generation reads."""

    model: ModelConfig


def sample_answers(
    values: Mapping[str, Any],
    prompts: Sequence[str],
    samples_per_prompt: int,
    images: Sequence[str],
) -> Iterator[Episode]:
    """Yield unscored answers to each prompt, in order. All are checked before the model loads.

    Args:
        values: A config as a plain dict. The sections that only training reads are passed over.
        prompts: The texts to answer. If there are none, the rows of `data.eval` are answered.
        samples_per_prompt: Answers to each.
        images: Files that a vision-language model sees with each of `prompts`.
    """
    config = GenerationConfig.from_mapping(values)
    data = config.data
    if images and not prompts:
        raise InputError("--image goes with --prompt. A data set names its images in a column.")
    shown = {"images": list(images)} if images else {}
    rows = [Row({"prompt": text, **shown}, "--prompt") for text in prompts]
    if prompts:
        data = data.for_bare_prompts()
    elif data.eval is not None:
        rows = list(read_rows(data.eval, "eval"))
    model, rollout = open_to_sample(trained_model(config.model), config), config.rollout
    length = usable_length(model)
    render, play = make_rollout(model.tokenizer, data, rollout, length, model.processor)
    tasks = [task for _, task in usable_rows(rows, render)]
    sampler = load_sampler(model, config)
    for start in range(0, len(tasks), _TASKS_AT_A_TIME):
        part = tasks[start : start + _TASKS_AT_A_TIME]
        seed = derive_seed(config.train.seed, "generate", start)
        seeds = episode_seeds(seed, len(part), samples_per_prompt)
        groups = play(part, sampler, rollout.params(), seeds)
        yield from (episode for group in groups for episode in group)


def answered_row(episode: Episode) -> dict[str, Any]:
    """Return an episode's row with its answer. As for TRL, that of several turns is messages."""
    return {
        **without_aliases(episode.task.row.columns),
        "completion": episode.turns if len(episode.turns) > 1 else episode.completion,
        "completion_ids": episode.completion_ids,
        "status": episode.status,
    }
