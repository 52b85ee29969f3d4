"""Building the sampler of a policy."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from thinkrl.data.batch import Batch
from thinkrl.engine.base import Engine
from thinkrl.integration.vllm_client import VLLMConfig
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.peft.merging import identity
from thinkrl.sampling.colocated import ColocatedSampler
from thinkrl.sampling.sampler import Sampler
from thinkrl.sampling.vllm import VLLMSampler
from thinkrl.utils.errors import InputError
from thinkrl.utils.imports import import_object


def build_sampler(
    policy: Any,
    model: ModelSource,
    server: VLLMConfig | None,
    cleanup: ExitStack,
    *,
    max_concurrent: int | None,
    max_tokens: int | None,
    max_cache_gb: float | None,
    engine: Engine | None = None,
    logprobs: Callable[[Batch], Tensor] | None = None,
    max_length: int = 0,
    router_replay: bool = False,
) -> Sampler:
    """Return a sampler on the vLLM server, or without one, that of the model's family.

    `cleanup` gets what must be closed. Only training passes `engine`, which may have sharded the
    policy, and what follows it. `LocalSampler` and `ColocatedSampler` describe the rest. Under
    `router_replay`, the sampler reports a mixture's experts, and the policy scores with them.
    """
    if router_replay:
        _turn_replay_on(policy)
    if server is None:
        make_sampler = import_object(model.family.sampler)
        limits: dict[str, Any] = {"max_concurrent": max_concurrent, "max_tokens": max_tokens}
        if max_cache_gb is not None:
            if "max_cache_gb" not in inspect.signature(make_sampler).parameters:
                raise InputError(
                    f"{model.family.sampler} has no KV cache to limit. Remove rollout.max_cache_gb."
                )
            limits["max_cache_gb"] = max_cache_gb
        with engine.unsharded(policy) if engine else nullcontext(policy) as unsharded:
            if router_replay:
                _turn_replay_on(unsharded)
            sampler: Sampler = make_sampler(unsharded, model.tokenizer, **limits)
        return sampler
    if not isinstance(policy, CausalPolicy):
        raise InputError("vLLM serves only causal models. Set rollout.sampler=local.")
    if server.colocate:
        colocated = ColocatedSampler(
            policy,
            model,
            server,
            max_length=max_length,
            bytes_to_come=partial(engine.bytes_to_come, with_gradients=False) if engine else None,
            whole=engine.whole if engine else identity,
            logprobs=logprobs,
            max_concurrent=max_concurrent,
        )
        return cleanup.enter_context(colocated)
    sharding: dict[str, Any] = {"ranks": engine.ranks, "whole": engine.whole} if engine else {}
    remote = VLLMSampler(
        policy,
        model.tokenizer,
        server,
        logprobs=logprobs,
        max_concurrent=max_concurrent,
        **sharding,
    )
    return cleanup.enter_context(closing(remote))


def _turn_replay_on(policy: Any) -> None:
    if isinstance(policy, CausalPolicy):
        policy.mixture.replay.turn_on()
