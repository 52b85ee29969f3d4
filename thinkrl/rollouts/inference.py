"""The rollout and the runner of a command that samples without training."""

from contextlib import ExitStack
from functools import partial

from thinkrl.models.compatibility import Asked, check_pairing, open_paired
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.source import ModelSource
from thinkrl.peft.adapters import load_for_inference, usable_length
from thinkrl.rollouts.base import Rollout
from thinkrl.rollouts.building import build_rollout
from thinkrl.rollouts.command_config import CommandConfig
from thinkrl.rollouts.config import asked_by_rollout
from thinkrl.rollouts.runner import Runner
from thinkrl.sampling.building import build_sampler
from thinkrl.sampling.sampler import Sampler
from thinkrl.sampling.vllm import check_server
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger


def open_runner(
    settings: ModelConfig,
    config: CommandConfig,
    also_asked: Asked | None = None,
    connections: ExitStack | None = None,
) -> tuple[Rollout, Runner]:
    """Check a model against the config. Its weights, with any adapter, load at the first sample.

    Args:
        settings: The model.
        config: The command's config.
        also_asked: What the command itself needs of the model's family.
        connections: Gets the connection to vLLM. Without it, `rollout.sampler` is not read.
    """
    if connections is None:
        local = config.rollout.model_copy(update={"sampler": "local"})
        config, connections = config.model_copy(update={"rollout": local}), ExitStack()
    asked = {**asked_by_rollout(config.rollout), **(also_asked or {})}
    model = open_paired(settings, asked)
    if model.head_kind != "language":
        raise InputError(
            f"{settings.name} is a classifier or a reward model, which cannot generate. To measure "
            "it, run thinkrl eval on its run without rewards or rollout settings."
        )
    check_pairing(model, asked)
    length = usable_length(model)
    rollout = build_rollout(model.tokenizer, config.data, config.rollout, length, model.processor)
    return rollout, Runner(partial(load_sampler, model, config, connections))


def load_sampler(model: ModelSource, config: CommandConfig, cleanup: ExitStack) -> Sampler:
    """Load a model for inference. A server is sent its weights, so that it surely runs those."""
    settings, rollout = model.settings, config.rollout
    if server := rollout.server:
        check_server(server)
    logger.info(f"Loading {settings.name} on {model.device}.")
    policy = model.family.make_policy(
        load_for_inference(model), model, fast_path=settings.fast_path, compile=settings.compile
    )
    sampler = build_sampler(
        policy,
        model,
        server,
        cleanup,
        max_concurrent=rollout.max_concurrent,
        max_tokens=config.train.max_tokens_per_microbatch,
        max_cache_gb=rollout.max_cache_gb,
    )
    if server:
        sampler.sync_weights(0)
    return sampler
