"""`thinkrl.train`: from a config to objects, and from those to a finished run."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from os import PathLike
from typing import Any

import torch

from thinkrl.algorithms.base import Algorithm
from thinkrl.data.rendering import PromptRenderer
from thinkrl.data.splits import open_splits
from thinkrl.environments.rollout import SingleTurnRollout
from thinkrl.models.causal import CausalPolicy
from thinkrl.models.loading import ModelSource
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.sampling.local import LocalSampler
from thinkrl.training.config import Config, find_algorithm
from thinkrl.training.config_files import Overrides, load_config
from thinkrl.training.result import TrainResult
from thinkrl.training.run_folder import RunFolder
from thinkrl.training.sources import BatchSource, RolloutSource
from thinkrl.training.trackers import TRACKERS, ProgressTracker, Tracker
from thinkrl.training.trainer import Trainer
from thinkrl.utils.errors import InputError
from thinkrl.utils.files import atomic_folder
from thinkrl.utils.imports import require_extra
from thinkrl.utils.logging import logger
from thinkrl.utils.seeding import derive_seed


def train(
    config: str | PathLike[str] | Mapping[str, Any] | Config,
    overrides: Overrides = (),
    *,
    resume: bool = False,
    progress: bool = True,
) -> TrainResult:
    """Train a model as a config describes, and write the run folder.

    Args:
        config: A YAML file, a dict or a config object. Its rewards may be functions.
        overrides: `["train.steps=5"]`, with values read as YAML, or `{"train.steps": 5}`.
        resume: Go on from the newest checkpoint in `train.output_dir`.
        progress: Show a progress bar on standard error.

    Raises:
        InputError: A fault in the config, the data or a reward. Where possible, it is found
            before the model loads.
    """
    config = load_config(config, overrides)
    _check_environment(config)
    with ExitStack() as cleanup:
        run = cleanup.enter_context(RunFolder.claim(config, resume=resume))
        model = ModelSource.open(config.model)
        algorithm, source = _build_online(config, model, cleanup)
        trainer = Trainer(algorithm, source, run, config.train)
        if resume:
            trainer.restore()
        run.write_config()
        trackers: list[Tracker] = [
            cleanup.enter_context(closing(TRACKERS[name](run, trainer.step)))
            for name in config.train.trackers
        ]
        if progress:
            bar = ProgressTracker(trainer.step, config.train.steps)
            trackers.append(cleanup.enter_context(closing(bar)))
        trainer.fit(trackers)
        with atomic_folder(run.model_dir) as folder:
            algorithm.policy.save(folder)
            model.tokenizer.save_pretrained(folder)
        return TrainResult.read(run)


def _check_environment(config: Config) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError(
            "ThinkRL trains in one process, and several would not share their gradients. "
            "Start it without torchrun or accelerate launch."
        )
    for name in config.train.trackers:
        require_extra(name, extra=name)


def _build_online(
    config: Config, model: ModelSource, cleanup: ExitStack
) -> tuple[Algorithm[Any], BatchSource]:
    """Check the rewards and the data, and only then load the model."""
    rollout, seed = config.rollout, config.train.seed
    if rollout.reshapes_distribution:
        logger.warning(
            "With rollout.top_p, top_k or repetition_penalty, answers are not drawn from the "
            "distribution that is trained, which biases the gradient."
        )
    rewards = WeightedRewards(config.rewards, config.train.max_reward_failure_rate)
    cleanup.callback(rewards.close)
    renderer = PromptRenderer(
        model.tokenizer, config.data, model.context_length, rollout.max_new_tokens
    )
    tasks = open_splits(config.data, renderer, seed, rewards.check)
    cleanup.callback(tasks.train.close)

    policy = _load_policy(config, model)
    sampler = LocalSampler(
        policy,
        model.tokenizer,
        max_rows=rollout.max_concurrent,
        max_tokens=config.train.max_tokens_per_microbatch,
    )
    turns = SingleTurnRollout(model.tokenizer)
    source = RolloutSource(tasks, turns, sampler, rewards, rollout, seed)
    return _build_algorithm(config, policy), source


def _load_policy(config: Config, model: ModelSource) -> CausalPolicy:
    precision = str(model.compute_dtype).removeprefix("torch.")
    logger.info(f"Loading {config.model.name} on {model.device}, computing in {precision}.")
    # New weights, such as the embeddings of added tokens, must be the same on a resume.
    torch.manual_seed(derive_seed(config.train.seed, "weights"))
    return CausalPolicy(
        model.load(trainable=True),
        fast_path=config.model.fast_path,
        compute_dtype=model.compute_dtype,
        activation_checkpointing=config.train.activation_checkpointing,
    )


def _build_algorithm(config: Config, policy: CausalPolicy) -> Algorithm[Any]:
    return find_algorithm(config.algorithm.name)(
        policy,
        max_tokens_per_microbatch=config.train.max_tokens_per_microbatch,
        seed=config.train.seed,
        **config.algorithm.model_dump(exclude_unset=True),
    )
