"""Sampling answers outside training, with the model and settings of a config."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from thinkrl.data.config import DataConfig
from thinkrl.data.readers import read_rows
from thinkrl.data.records import Episode, Row
from thinkrl.data.splits import usable_rows
from thinkrl.environments.rollout import episode_seeds
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading import ModelSource
from thinkrl.peft.adapters import load_for_inference, usable_length
from thinkrl.registry import SAMPLER_REGISTRY
from thinkrl.sampling.sampler import Sampler
from thinkrl.training.commands.eval_config import trained_model
from thinkrl.training.config.schema import Config
from thinkrl.training.config.sections import RolloutConfig, TrainConfig
from thinkrl.training.pairings import asked_by_rollout, check_pairing
from thinkrl.training.rollouts import make_rollout
from thinkrl.utils.errors import InputError
from thinkrl.utils.seeding import derive_seed
from thinkrl.utils.settings import Settings

_TASKS_AT_A_TIME = 256


class GenerationConfig(Settings):
    """The sections of a config that generation reads."""

    model: ModelConfig
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()


def generate(
    values: Mapping[str, Any],
    prompts: Sequence[str],
    samples_per_prompt: int,
    images: Sequence[str] = (),
) -> Iterator[Episode]:
    """Yield unscored answers to each prompt, in order. All are checked before the model loads.

    Args:
        values: A config as a plain dict. The sections that only training reads are passed over.
        prompts: The texts to answer. If there are none, the rows of `data.eval` are answered.
        samples_per_prompt: Answers to each.
        images: Files that a vision-language model sees with each of `prompts`.
    """
    training_only = Config.model_fields.keys() - GenerationConfig.model_fields.keys()
    config = GenerationConfig.parse(
        {k: v for k, v in values.items() if k not in training_only and v is not None}
    )
    data = config.data
    if images and not prompts:
        raise InputError("--image goes with --prompt. A data set names its images in a column.")
    shown = {"images": list(images)} if images else {}
    rows = [Row({"prompt": text, **shown}, "--prompt") for text in prompts]
    if prompts:
        data = data.for_bare_prompts()
    elif data.eval is not None:
        rows = list(read_rows(data.eval, "eval"))
    model, rollout = ModelSource.open(trained_model(config.model)), config.rollout
    length = usable_length(model)
    render, play = make_rollout(model.tokenizer, data, rollout, length, model.processor)
    tasks = [task for _, task in usable_rows(rows, render)]
    sampler = load_sampler(model, rollout, config.train)
    for start in range(0, len(tasks), _TASKS_AT_A_TIME):
        part = tasks[start : start + _TASKS_AT_A_TIME]
        seed = derive_seed(config.train.seed, "generate", start)
        seeds = episode_seeds(seed, len(part), samples_per_prompt)
        groups = play(part, sampler, rollout.params(), seeds)
        yield from (episode for group in groups for episode in group)


def load_sampler(model: ModelSource, rollout: RolloutConfig, train: TrainConfig) -> Sampler:
    """Load a model for inference, with any adapter, and return a sampler of it."""
    settings = model.settings
    check_pairing(model, {**asked_by_rollout(rollout), "vllm": None})
    policy = model.family.make_policy(
        load_for_inference(model), model, fast_path=settings.fast_path, compile=settings.compile
    )
    sampler: Sampler = SAMPLER_REGISTRY[model.family.sampler](
        policy,
        model.tokenizer,
        max_rows=rollout.max_concurrent,
        max_tokens=train.max_tokens_per_microbatch,
    )
    return sampler
