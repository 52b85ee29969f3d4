"""From a config to an algorithm and a source of batches. The model's weights load last."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from transformers import AutoModel

from thinkrl.algorithms.base import Algorithm
from thinkrl.data.column_use import describe_columns
from thinkrl.data.examples import RENDERERS, DemonstrationRenderer
from thinkrl.data.records import Example, Task
from thinkrl.data.rendering import Renderer
from thinkrl.data.splits import Splits, open_splits
from thinkrl.models.compatibility import check_pairing
from thinkrl.models.loading.quantization import quantization_method, quantized_bits
from thinkrl.models.loading.source import ModelSource, noting_opened_models
from thinkrl.models.policies.budget import Workload
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.peft.adapters import check_trainable, load_for_training, usable_length
from thinkrl.registry import ROLLOUT_REGISTRY
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.rollouts.base import Rollout
from thinkrl.rollouts.building import build_rollout
from thinkrl.rollouts.hinted import HintedRollout
from thinkrl.rollouts.runner import ColocatedRunner, Runner, ServerRunner
from thinkrl.rollouts.step_rewards import StepScoredRollout
from thinkrl.rollouts.teacher_hints import TeacherHints
from thinkrl.rollouts.written import WrittenRollout
from thinkrl.sampling.building import build_sampler
from thinkrl.sampling.colocated import check_colocation
from thinkrl.sampling.sampler import Sampler
from thinkrl.sampling.vllm import check_server
from thinkrl.training.compatibility import asked_by_run
from thinkrl.training.job import Job, Placement, layout_of
from thinkrl.training.schema import Config, find_algorithm
from thinkrl.training.sources.base import BatchSource
from thinkrl.training.sources.curriculum import Curriculum
from thinkrl.training.sources.offline import ExampleSource
from thinkrl.training.sources.online import Rollouts, RolloutSource
from thinkrl.training.teaching import TeacherSource, open_teacher
from thinkrl.utils.accelerator import accelerator_of
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger
from thinkrl.utils.memory import explaining_memory
from thinkrl.utils.seeding import derive_seed

_Open = Callable[..., Splits[Any]]


def build(
    config: Config, model: ModelSource, job: Job, cleanup: ExitStack, open_data: _Open = open_splits
) -> tuple[Algorithm[Any], BatchSource]:
    """Check all that can be checked, then load the model. `cleanup` gets what must be closed."""
    check_run(config, model, job)
    placement = job.plan(config, model)
    teacher = open_teacher(config, model, job, cleanup)
    if config.is_online:
        return _build_online(config, model, teacher, job, placement, cleanup, open_data)
    renderer = example_renderer(config, model)
    examples = open_data(config.data, renderer, config.train.seed)
    cleanup.callback(examples.train.close)
    logger.info(describe_columns(config.data, renderer))
    workload = Workload(renderer.max_tokens or 1)
    algorithm = load_algorithm(config, model, job, placement, workload, teacher)
    return algorithm, ExampleSource(examples, algorithm, config.train.batch_size)


def check_run(config: Config, model: ModelSource, job: Job) -> None:
    """Refuse settings that do not suit the model. No weights are loaded."""
    check_pairing(model, asked_by_run(config, job.strategy))
    check_trainable(
        model, find_algorithm(config.algorithm.name).policy_class.head_kind, config.peft
    )
    config.algorithm.check_model(model)


def place_reward_models(
    rewards: WeightedRewards,
    opened: Sequence[ModelSource],
    model: ModelSource,
    placement: Placement,
) -> int:
    """Load the `opened` models that can be sharded, and return the bytes of the rest."""
    with explaining_memory("loading the model"):
        sharded = rewards.shard_models(placement.meshes) if placement.meshes else []
    return bytes_beside(model, [m for m in opened if not any(m is other for other in sharded)])


def bytes_beside(model: ModelSource, others: Sequence[ModelSource]) -> int:
    """Return the size of the other models' weights that will share a GPU with this one."""
    card, total = accelerator_of(model.device), 0
    for other in others:
        if card and accelerator_of(other.device) is card and other.settings.device_map is None:
            trunk = other.skeleton(AutoModel, other.architecture)
            layers, full = (
                trunk.num_parameters(exclude_embeddings=True),
                other.compute_dtype.itemsize,
            )
            total += (trunk.num_parameters() - layers) * full
            total += layers * (quantized_bits(other.architecture) or 8 * full) // 8
    return total


def load_policy(config: Config, model: ModelSource) -> TransformerPolicy:
    """Load the policy that a run starts from."""
    # New weights, such as an adapter's, are part of the reference: a resume must make the same.
    torch.manual_seed(derive_seed(config.train.seed, "weights"))
    algorithm_class = find_algorithm(config.algorithm.name)
    num_steps = config.train.steps - config.algorithm.num_frozen_steps
    num_updates = num_steps * config.algorithm.updates_per_step
    return algorithm_class.make_policy(
        load_for_training(
            model,
            algorithm_class.policy_class.head_kind,
            config.peft,
            num_updates=num_updates,
            dtype=config.optimizer.storage_dtype(model.compute_dtype),
        ),
        model,
        fast_path=config.model.fast_path,
        compute_dtype=model.compute_dtype,
        activation_checkpointing=config.train.activation_checkpointing,
        compile=config.model.compile,
    )


def plain_rollout(config: Config, model: ModelSource) -> Rollout:
    """Return the rollout that an online run evaluates with. Its `renderer` renders the rows."""
    context = usable_length(model, config.peft)
    return build_rollout(model.tokenizer, config.data, config.rollout, context, model.processor)


def run_rollouts(
    config: Config, model: ModelSource, cleanup: ExitStack
) -> tuple[Rollouts, Callable[[Task], None], Callable[[Task], None]]:
    """Return the rollouts of an online run, and what refuses a task that they could not run.

    The first check is for every task, and the second for those that are trained on.
    """
    train = plain = plain_rollout(config, model)
    separator, hint = config.rollout.step_separator, config.algorithm.second_try_hint
    hinted, scorer = None if hint is None else HintedRollout(plain, hint), None
    if config.rollout.tree_width is not None:
        train = ROLLOUT_REGISTRY["tree"](plain.renderer, separator, config.rollout.tree_width)
    if config.step_scorer is not None:
        scorer = cleanup.enter_context(closing(config.step_scorer.build()))
        train = StepScoredRollout(train, scorer, separator)
    written, hints = None, None
    if share := config.algorithm.written_share:
        data = config.data.model_copy(update={"overlong": "truncate"})
        limit, stops = plain.context_length or 2**31, model.stop_tokens
        examples = DemonstrationRenderer(model.tokenizer, data, limit, stop_tokens=stops)
        train = written = WrittenRollout(train, examples, share)
    if config.teacher is not None and config.teacher.hint is not None:
        hints = TeacherHints(plain.renderer, config.teacher)

    def check(task: Task) -> None:
        plain.check(task)
        if hinted is not None:
            hinted.hinted(task)
        if scorer is not None:
            scorer.check(task)
        if hints is not None:
            hints.prompt(task)

    def train_check(task: Task) -> None:
        if written is not None:
            written.written(task, config.rollout.max_new_tokens)

    return Rollouts(train, plain, hinted, hints), check, train_check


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
    teacher: TeacherSource | None,
    job: Job,
    placement: Placement,
    cleanup: ExitStack,
    open_data: _Open,
) -> tuple[Algorithm[Any], BatchSource]:
    rollout, seed, ranks = config.rollout, config.train.seed, job.ranks
    is_estimated = rollout.truncation.is_on and not model.family.why_not("denoising", model)
    if config.algorithm.scores_as_sampled and (rollout.has_penalty or is_estimated):
        keys = "repetition_penalty" if rollout.has_penalty else "min_p, top_k or top_p"
        logger.warning(
            f"With rollout.{keys}, this model's completions are not drawn from the distribution "
            "that is trained, which biases the gradient."
        )
    limit = config.train.max_reward_failure_rate
    with noting_opened_models() as reward_models:
        rewards = WeightedRewards(config.rewards, limit, ranks, num_steps=config.train.steps)
        cleanup.callback(rewards.close)
        rollouts, check_for_rollouts, train_check = run_rollouts(config, model, cleanup)
    renderer, lengths, hinted_lengths = rollouts.evaluate.renderer, {0}, {0}

    def check(task: Task) -> None:
        rewards.check(task)
        check_for_rollouts(task)
        lengths.add(len(task.prompt_ids))
        if rollouts.teacher_hints is not None:
            start, num_replaced = rollouts.teacher_hints.prompt(task)
            hinted_lengths.add(len(start) + len(task.prompt_ids) - num_replaced)

    tasks = open_data(config.data, renderer, seed, check, train_check=train_check)
    cleanup.callback(tasks.train.close)
    logger.info(describe_columns(config.data, renderer))
    rewards.finish_checks(
        warn_of_unscored_rows="unscored_rows" not in config.train.ignore_diagnoses
    )
    longest = max(lengths) + rollout.max_new_tokens
    if teacher is not None:
        teacher.check_length(max(hinted_lengths) + rollout.max_new_tokens)
    if rollout.vllm.colocate:
        check_colocation(rollout.vllm, model, ranks.count)
    elif rollout.sampler == "vllm":
        stored = quantization_method(model.architecture)
        ranks.on_main(partial(check_server, rollout.vllm, longest, stored), "connecting to vLLM")

    reserved = place_reward_models(rewards, reward_models, model, placement)
    algorithm = load_algorithm(config, model, job, placement, Workload(longest, reserved), teacher)
    return algorithm, RolloutSource(
        tasks,
        rollouts,
        _build_runner(config, model, algorithm, longest, cleanup),
        rewards,
        rollout,
        config.train,
        algorithm,
        Curriculum(config.data.curriculum, rewards.weights) if config.data.curriculum else None,
    )


def build_run_sampler(
    config: Config, model: ModelSource, algorithm: Algorithm[Any], longest: int, cleanup: ExitStack
) -> Sampler:
    """Return the sampler of an online run, whose sequences have at most `longest` tokens."""
    policy, engine, rollout = algorithm.policy, algorithm.engine, config.rollout
    if algorithm.policy_class.head_kind != "language":
        raise InputError(f"{config.algorithm.name} takes prompts, but its policy cannot generate.")
    return build_sampler(
        policy,
        model,
        rollout.server,
        cleanup,
        max_concurrent=rollout.max_concurrent,
        max_tokens=config.train.max_tokens_per_microbatch,
        max_cache_gb=rollout.max_cache_gb,
        engine=engine,
        logprobs=algorithm.logprobs,
        max_length=longest,
        router_replay=rollout.router_replay,
    )


def _build_runner(
    config: Config, model: ModelSource, algorithm: Algorithm[Any], longest: int, cleanup: ExitStack
) -> Runner:
    policy, engine, rollout = algorithm.policy, algorithm.engine, config.rollout
    sampler = build_run_sampler(config, model, algorithm, longest, cleanup)
    if rollout.server is None:
        return Runner(lambda: sampler, engine.ranks, partial(engine.unsharded, policy))
    if rollout.server.colocate:
        return ColocatedRunner(lambda: sampler)
    runner = ServerRunner(sampler, engine.ranks, rollout.max_staleness + 1)
    return cleanup.enter_context(closing(runner))


def load_algorithm(
    config: Config,
    model: ModelSource,
    job: Job,
    placement: Placement,
    workload: Workload,
    teacher: TeacherSource | None = None,
) -> Algorithm[Any]:
    """Load the models as `Job.plan` has said."""
    if teacher is not None:
        teacher.check_length(workload.longest)
    precision = str(model.compute_dtype).removeprefix("torch.")
    parts = filter(None, (job.strategy, f"{job.ranks.count} processes", str(layout_of(config))))
    spread = "" if job.strategy == "single" else f" ({', '.join(parts)})"
    logger.info(f"Loading {config.model.name} on {model.device}{spread}, computing in {precision}.")
    if config.optimizer.weights == "bfloat16" and model.compute_dtype == torch.float32:
        logger.info(
            "The weights are rounded to bfloat16, but held in float32 to compute in it. "
            "model.dtype=bfloat16 halves their memory, and is slow on most CPUs."
        )
    with explaining_memory("loading the model"), placement.loading():
        student = load_policy(config, model)
        algorithm = find_algorithm(config.algorithm.name)(
            student,
            **({} if teacher is None else teacher.load(student)),
            max_tokens_per_microbatch=config.train.max_tokens_per_microbatch,
            seed=config.train.seed,
            optimizer=config.optimizer.model_dump(),
            make_engine=placement.make_engine,
            workload=workload,
            **config.algorithm.model_dump(exclude_unset=True),
        )
    policy = algorithm.policy
    if (card := accelerator_of(policy.device)) and isinstance(policy, TransformerPolicy):
        kernels = " and ".join(policy.attention_kernels()) or "no kernel"
        logger.info(f"On the {card.name}, attention runs on {kernels}.")
    if algorithm.memory_budget.offloads_reference:
        logger.info("To make room, the reference waits on the host between its passes.")
    return algorithm
