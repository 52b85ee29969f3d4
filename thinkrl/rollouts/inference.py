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
from thinkrl.rollouts.runner import ColocatedRunner, Runner
from thinkrl.sampling.building import build_sampler
from thinkrl.sampling.colocated import check_colocation
from thinkrl.sampling.sampler import Sampler
from thinkrl.sampling.vllm import check_server
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger


def open_runner(
    settings: ModelConfig,
    config: CommandConfig,
    cleanup: ExitStack,
    also_asked: Asked | None = None,
    *,
    is_search: bool = False,
) -> tuple[Rollout, Runner]:
    """Check a model against the config. Its weights, with any adapter, load at the first sample.

    Args:
        settings: The model.
        config: The command's config.
        cleanup: Gets the connection to vLLM, and a colocated server.
        also_asked: What the command itself needs of the model's family.
        is_search: It calls the sampler itself. Only a search uses a server that is not colocated.
    """
    server = config.rollout.vllm
    if not (is_search or server.colocate):
        local = config.rollout.model_copy(update={"sampler": "local"})
        config = config.model_copy(update={"rollout": local})
    asked = {**asked_by_rollout(config.rollout), **(also_asked or {})}
    model = open_paired(settings, asked)
    if model.head_kind != "language":
        raise InputError(
            f"{settings.name} is a classifier or a reward model, which cannot generate. To measure "
            "it, run thinkrl eval on its run without rewards or rollout settings."
        )
    check_pairing(model, asked)
    if server.colocate:
        check_colocation(server, model)
    length = usable_length(model)
    rollout = build_rollout(model.tokenizer, config.data, config.rollout, length, model.processor)
    load = partial(load_sampler, model, config, cleanup, is_search=is_search)
    return rollout, ColocatedRunner(load) if server.colocate else Runner(load)


def load_sampler(
    model: ModelSource, config: CommandConfig, cleanup: ExitStack, *, is_search: bool
) -> Sampler:
    """Load a model for inference. A search's server is sent its weights, as no runner will."""
    settings, rollout = model.settings, config.rollout
    if (server := rollout.server) and not server.colocate:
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
    if server and is_search:
        sampler.sync_weights(0)
    return sampler
