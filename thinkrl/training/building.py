"""From a config to an algorithm and a source of batches. The model's weights load last."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from thinkrl.algorithms.base import Algorithm
from thinkrl.data.column_use import describe_columns
from thinkrl.data.examples import RENDERERS
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Example, Task
from thinkrl.data.rendering import Renderer
from thinkrl.data.splits import Splits, open_splits
from thinkrl.engine.base import EngineFactory
from thinkrl.engine.ranks import Ranks
from thinkrl.models.compatibility import check_pairing
from thinkrl.models.loading.quantization import quantization_method
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.peft.adapters import check_trainable, load_for_training, usable_length
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.rollouts.base import Rollout
from thinkrl.rollouts.building import Rollouts, make_rollout
from thinkrl.rollouts.runner import LocalRunner, Runner, ServerRunner
from thinkrl.sampling.vllm import VLLMSampler, check_server
from thinkrl.training.compatibility import asked_by_run
from thinkrl.training.job import Job
from thinkrl.training.schema import Config, find_algorithm
from thinkrl.training.sources.base import BatchSource
from thinkrl.training.sources.offline import ExampleSource
from thinkrl.training.sources.online import RolloutSource
from thinkrl.utils.errors import InputError
from thinkrl.utils.imports import import_object
from thinkrl.utils.logging import logger
from thinkrl.utils.memory import explaining_memory
from thinkrl.utils.seeding import derive_seed

_Load = Callable[[], Algorithm[Any]]
_Open = Callable[..., Splits[Any]]


def build(
    config: Config, model: ModelSource, job: Job, cleanup: ExitStack, open_data: _Open = open_splits
) -> tuple[Algorithm[Any], BatchSource]:
    """Check all that can be checked, then load the model. `cleanup` gets what must be closed."""
    check_pairing(model, asked_by_run(config, job.strategy))
    check_trainable(
        model, find_algorithm(config.algorithm.name).policy_class.head_kind, config.peft
    )
    config.algorithm.check_model(model)
    load = partial(_load_algorithm, config, model, job, *job.plan(config, model))
    if config.is_online:
        return _build_online(config, model, job.ranks, load, cleanup, open_data)
    return _build_offline(config, model, load, cleanup, open_data)


def load_policy(config: Config, model: ModelSource) -> TransformerPolicy:
    """Load the policy that a run starts from."""
    # New weights, such as an adapter's, are part of the reference: a resume must make the same.
    torch.manual_seed(derive_seed(config.train.seed, "weights"))
    algorithm_class = find_algorithm(config.algorithm.name)
    num_steps = config.train.steps - config.algorithm.num_frozen_steps
    num_updates = num_steps * config.algorithm.updates_per_step
    return algorithm_class.make_policy(
        load_for_training(
            model, algorithm_class.policy_class.head_kind, config.peft, num_updates=num_updates
        ),
        model,
        fast_path=config.model.fast_path,
        compute_dtype=model.compute_dtype,
        activation_checkpointing=config.train.activation_checkpointing,
        compile=config.model.compile,
    )


def prompt_renderer(config: Config, model: ModelSource) -> tuple[PromptRenderer, Rollout]:
    """Return what renders the rows of an online run, and its plain rollout."""
    context = usable_length(model, config.peft)
    return make_rollout(model.tokenizer, config.data, config.rollout, context, model.processor)


def run_rollouts(config: Config, renderer: PromptRenderer, plain: Rollout) -> Rollouts:
    """Return the rollouts of an online run, given what `prompt_renderer` returned."""
    hint = config.algorithm.second_try_hint
    return Rollouts.of_run(config.rollout, renderer, plain, hint, config.step_scorer)


def example_renderer(config: Config, model: ModelSource) -> Renderer[Example]:
    """Return what renders the rows of an offline run."""
    algorithm_class, limit = find_algorithm(config.algorithm.name), config.train.max_length
    return RENDERERS[algorithm_class.data_kind](
        model.tokenizer,
        config.data,
        min(limit, usable_length(model, config.peft) or limit),
        keep_tail=algorithm_class.policy_class.head_kind != "language",
        processor=model.processor,
        stop_tokens=model.stop_tokens,
    )


def _build_online(
    config: Config,
    model: ModelSource,
    ranks: Ranks,
    load: _Load,
    cleanup: ExitStack,
    open_data: _Open,
) -> tuple[Algorithm[Any], BatchSource]:
    rollout, seed = config.rollout, config.train.seed
    if rollout.reshapes_distribution:
        logger.warning(
            "With rollout.top_p, top_k or repetition_penalty, answers are not drawn from the "
            "distribution that is trained, which biases the gradient."
        )
    limit = config.train.max_reward_failure_rate
    rewards = WeightedRewards(config.rewards, limit, ranks, num_steps=config.train.steps)
    cleanup.callback(rewards.close)
    renderer, plain = prompt_renderer(config, model)
    rollouts = cleanup.enter_context(closing(run_rollouts(config, renderer, plain)))
    lengths = {0}

    def check(task: Task) -> None:
        rewards.check(task)
        rollouts.check(task)
        lengths.add(len(task.prompt_ids))

    tasks = open_data(config.data, renderer, seed, check)
    cleanup.callback(tasks.train.close)
    logger.info(describe_columns(config.data, renderer))
    rewards.finish_checks(
        warn_of_unscored_rows="unscored_rows" not in config.train.ignore_diagnoses
    )
    if rollout.sampler == "vllm":
        longest = max(lengths) + rollout.max_new_tokens
        stored = quantization_method(model.architecture)
        ranks.on_main(partial(check_server, rollout.vllm, longest, stored), "connecting to vLLM")

    algorithm = load()
    runner = _build_runner(config, model, algorithm, cleanup)
    return algorithm, RolloutSource(
        tasks, rollouts, runner, rewards, algorithm, rollout, config.train
    )


def _build_runner(
    config: Config,
    model: ModelSource,
    algorithm: Algorithm[Any],
    cleanup: ExitStack,
) -> Runner:
    policy, engine, rollout = algorithm.policy, algorithm.engine, config.rollout
    if algorithm.policy_class.head_kind != "language":
        raise InputError(f"{config.algorithm.name} takes prompts, but its policy cannot answer.")
    if rollout.sampler == "vllm":
        if not isinstance(policy, CausalPolicy):
            raise InputError("vLLM serves only causal models. Set rollout.sampler=local.")
        server = VLLMSampler(
            policy,
            model.tokenizer,
            rollout.vllm,
            ranks=engine.ranks,
            whole=engine.whole,
            logprobs=algorithm.logprobs,
            max_concurrent=rollout.max_concurrent,
        )
        cleanup.callback(server.close)
        runner = ServerRunner(server, engine.ranks, rollout.max_staleness + 1)
        return cleanup.enter_context(closing(runner))
    with engine.unsharded(policy) as whole_policy:
        sampler = import_object(model.family.sampler)(
            whole_policy,
            model.tokenizer,
            max_concurrent=rollout.max_concurrent,
            max_tokens=config.train.max_tokens_per_microbatch,
        )
    return LocalRunner(sampler, partial(engine.unsharded, policy), engine.ranks)


def _build_offline(
    config: Config, model: ModelSource, load: _Load, cleanup: ExitStack, open_data: _Open
) -> tuple[Algorithm[Any], BatchSource]:
    renderer = example_renderer(config, model)
    examples = open_data(config.data, renderer, config.train.seed)
    cleanup.callback(examples.train.close)
    logger.info(describe_columns(config.data, renderer))
    algorithm = load()
    return algorithm, ExampleSource(examples, algorithm, config.train.batch_size)


def _load_algorithm(
    config: Config, model: ModelSource, job: Job, make_engine: EngineFactory, device: torch.device
) -> Algorithm[Any]:
    precision = str(model.compute_dtype).removeprefix("torch.")
    spread = "" if job.strategy == "single" else f" ({job.strategy}, {job.ranks.count} processes)"
    logger.info(f"Loading {config.model.name} on {model.device}{spread}, computing in {precision}.")
    with explaining_memory("loading the model"):
        return find_algorithm(config.algorithm.name)(
            load_policy(config, replace(model, device=device)),
            max_tokens_per_microbatch=config.train.max_tokens_per_microbatch,
            seed=config.train.seed,
            make_engine=make_engine,
            **config.algorithm.model_dump(exclude_unset=True),
        )
