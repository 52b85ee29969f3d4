"""From a config to an algorithm and a source of batches. The model's weights load last."""

from contextlib import ExitStack
from typing import Any

import torch

from thinkrl.algorithms.base import Algorithm
from thinkrl.data.examples import RENDERERS
from thinkrl.data.rendering import PromptRenderer
from thinkrl.data.splits import open_splits
from thinkrl.environments.rollout import SingleTurnRollout
from thinkrl.models.causal import CausalPolicy
from thinkrl.models.loading import ModelSource
from thinkrl.peft.adapters import check_trainable, load_for_training, usable_length
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.sampling.local import LocalSampler
from thinkrl.training.config import Config, find_algorithm
from thinkrl.training.sources import BatchSource, ExampleSource, RolloutSource
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger
from thinkrl.utils.seeding import derive_seed


def build(
    config: Config, model: ModelSource, cleanup: ExitStack
) -> tuple[Algorithm[Any], BatchSource]:
    """Check all that can be checked, then load the model. `cleanup` gets what must be closed."""
    check_trainable(
        model, find_algorithm(config.algorithm.name).policy_class.head_kind, config.peft
    )
    config.algorithm.check_model(model)
    return (_build_online if config.is_online else _build_offline)(config, model, cleanup)


def _build_online(
    config: Config, model: ModelSource, cleanup: ExitStack
) -> tuple[Algorithm[Any], BatchSource]:
    rollout, seed = config.rollout, config.train.seed
    if rollout.reshapes_distribution:
        logger.warning(
            "With rollout.top_p, top_k or repetition_penalty, answers are not drawn from the "
            "distribution that is trained, which biases the gradient."
        )
    rewards = WeightedRewards(config.rewards, config.train.max_reward_failure_rate)
    cleanup.callback(rewards.close)
    context = usable_length(model, config.peft)
    renderer = PromptRenderer(model.tokenizer, config.data, context, rollout.max_new_tokens)
    tasks = open_splits(config.data, renderer, seed, rewards.check)
    cleanup.callback(tasks.train.close)

    algorithm = _build_algorithm(config, model)
    if not isinstance(algorithm.policy, CausalPolicy):
        raise InputError(f"{config.algorithm.name} takes prompts, but its policy cannot answer.")
    sampler = LocalSampler(
        algorithm.policy,
        model.tokenizer,
        max_rows=rollout.max_concurrent,
        max_tokens=config.train.max_tokens_per_microbatch,
    )
    turns = SingleTurnRollout(model.tokenizer)
    return algorithm, RolloutSource(tasks, turns, sampler, rewards, algorithm.keeps, rollout, seed)


def _build_offline(
    config: Config, model: ModelSource, cleanup: ExitStack
) -> tuple[Algorithm[Any], BatchSource]:
    algorithm_class, limit = find_algorithm(config.algorithm.name), config.train.max_length
    renderer = RENDERERS[algorithm_class.data_kind](
        model.tokenizer,
        config.data,
        min(limit, usable_length(model, config.peft) or limit),
        keep_tail=algorithm_class.policy_class.head_kind != "language",
    )
    examples = open_splits(config.data, renderer, config.train.seed)
    cleanup.callback(examples.train.close)
    algorithm = _build_algorithm(config, model)
    return algorithm, ExampleSource(examples, algorithm, config.train.batch_size)


def _build_algorithm(config: Config, model: ModelSource) -> Algorithm[Any]:
    precision = str(model.compute_dtype).removeprefix("torch.")
    logger.info(f"Loading {config.model.name} on {model.device}, computing in {precision}.")
    # New weights, such as an adapter's, are part of the reference: a resume must make the same.
    torch.manual_seed(derive_seed(config.train.seed, "weights"))
    algorithm_class = find_algorithm(config.algorithm.name)
    num_steps = config.train.steps - config.algorithm.num_frozen_steps
    num_updates = num_steps * config.algorithm.updates_per_step
    policy = algorithm_class.policy_class(
        load_for_training(model, algorithm_class.policy_class.head_kind, config.peft, num_updates),
        fast_path=config.model.fast_path,
        compute_dtype=model.compute_dtype,
        activation_checkpointing=config.train.activation_checkpointing,
    )
    return algorithm_class(
        policy,
        max_tokens_per_microbatch=config.train.max_tokens_per_microbatch,
        seed=config.train.seed,
        **config.algorithm.model_dump(exclude_unset=True),
    )
