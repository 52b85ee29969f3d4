"""The sampling of a run's largest step, on sizes."""

from contextlib import ExitStack
from typing import Any, NamedTuple, cast

from thinkrl.algorithms.base import Algorithm
from thinkrl.diagnostics.planning.batches import StepShape
from thinkrl.integration.vllm.memory import SleepingBytes, sleeping_bytes
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.sampling.budget import plain_cache_bytes
from thinkrl.sampling.colocated import find_share, served_bytes
from thinkrl.sampling.sampler import Request
from thinkrl.training.building import build_run_sampler
from thinkrl.training.schema import Config
from thinkrl.utils.accelerator import accelerator_of
from thinkrl.utils.memory import format_bytes


class Sampling(NamedTuple):
    """What the meter of the trainer's own tensors does not show.

    Attributes:
        is_here: Whether the run samples on the trainer's device.
        notes: For the user.
        server_awake: The least that a colocated server takes to sample.
        server_asleep: What it keeps during an update.
    """

    is_here: bool
    notes: tuple[str, ...] = ()
    server_awake: int = 0
    server_asleep: SleepingBytes = SleepingBytes(0, 0)


def rehearse_sampling(
    config: Config, model: ModelSource, algorithm: Algorithm[Any], shape: StepShape
) -> Sampling:
    """Take the memory that sampling does, or work out what a server would take."""
    if not config.is_online:
        return Sampling(is_here=False)
    if config.rollout.server is not None:
        card, policy = accelerator_of(model.device), cast(CausalPolicy, algorithm.policy)
        if card is None or not config.rollout.server.colocate:
            return Sampling(False, ("The vLLM server's own memory is not counted.",))
        weights = served_bytes(policy, model)
        share, asleep = find_share(card, weights, 0), sleeping_bytes(weights)
        note = (
            f"vLLM is estimated, with the KV cache of one sequence. It may take up to "
            f"{format_bytes(share)}."
        )
        awake = asleep.gpu + weights + plain_cache_bytes(policy, shape.length)
        return Sampling(True, (note,), awake, asleep)

    engine, sampler = algorithm.engine, build_run_sampler(config, model, algorithm, 0, ExitStack())
    if not hasattr(sampler, "rehearse"):
        return Sampling(False, (f"{type(sampler).__name__} is not simulated.",))
    params = config.rollout.params(max_new_tokens=shape.completion_length)
    num_prompts = -(-shape.num_prompts // engine.ranks.count)
    with engine.unsharded(algorithm.policy):
        request = Request((0,) * shape.prompt_length, params)
        count = sampler.rehearse(request, num_prompts, shape.group_size)
    return Sampling(True, (f"Completions in flight, each at its full length: {count:,}.",))
