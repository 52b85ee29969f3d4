"""Sampling on vLLM servers, which are sent the policy's weights."""

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import cycle

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from thinkrl.data.batch import Batch
from thinkrl.data.records import Trace
from thinkrl.engine.ranks import ALONE, Ranks
from thinkrl.integration.vllm.adapters import LORA_RANKS, AdapterError
from thinkrl.integration.vllm.bridge import choose_bridge
from thinkrl.integration.vllm_client import (
    Completion,
    Prompt,
    ServerError,
    ServerInfo,
    VLLMClient,
    VLLMConfig,
    WeightsLostError,
)
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.peft.lora_factors import Factors, lora_factors, lora_rank, why_not_plain_lora
from thinkrl.peft.merging import base_tensors, check_mergeable, identity, merged_tensors
from thinkrl.sampling.probe import (
    PROBE_PARAMS,
    are_alike,
    by_engine,
    compare,
    explained_gap,
    probe_requests,
    random_adapter,
)
from thinkrl.sampling.sampler import Request, refuse_images
from thinkrl.sampling.stops import find_end
from thinkrl.utils.errors import InputError, ThinkRLError
from thinkrl.utils.logging import logger
from thinkrl.utils.tokenizer import decode, find_stop_tokens

# vLLM's limit. Further stop strings end a completion all the same, once it has come back.
_MAX_STOP_STRINGS = 4


def check_server(
    config: VLLMConfig, max_length: int | None = None, quantization: str | None = None
) -> None:
    """Wait for each server, and check that it can be trained against.

    It needs room for `max_length` tokens. `quantization` is that of the trainer's checkpoint.
    """
    servers = config.for_each_server()
    ServerInfo.common({str(own.url): _checked(own, max_length, quantization) for own in servers})


def _checked(config: VLLMConfig, max_length: int | None, quantization: str | None) -> ServerInfo:
    with VLLMClient(config) as client:
        try:
            info = client.info()
        except ThinkRLError as error:
            raise InputError(str(error)) from error
    choose_bridge(config, info)
    if info.logprobs_mode != "processed_logprobs":
        raise InputError(
            f"The vLLM server at {config.url} reports {info.logprobs_mode}, which ignore the "
            "temperature. Start it with 'thinkrl serve'."
        )
    if quantization is not None and info.is_quantized:
        raise InputError(
            f"The vLLM server at {config.url} is quantised, as is the checkpoint ({quantization}), "
            "but it would be sent dequantised weights. Write those with 'thinkrl export FOLDER "
            "--out DIR', and serve and train DIR."
        )
    info.check_length(max_length or 0, config)
    return info


class VLLMSampler:
    """A `Sampler` that has vLLM servers write the completions. Only the main rank talks to them.

    Under a repetition penalty, traces have no `sampler_logprobs`. vLLM gives them only after it,
    and an importance weight would take the penalty for a mismatch.

    A plain LoRA adapter is sent alone, if the server takes adapters. Any other is merged.

    Args:
        policy: The model whose weights are sent.
        tokenizer: Its tokenizer, for stop tokens and stop strings.
        config: The server, or several.
        ranks: The processes of the job. Only the trainer passes this, and the next two.
        whole: Gives the full tensor of a parameter that may be sharded. All ranks call it together.
        logprobs: Gives the trainer's `[B, T]` log-probs of a batch. All ranks call it together.
        max_concurrent: The most completions that each engine is asked for at a time.
    """

    def __init__(
        self,
        policy: CausalPolicy,
        tokenizer: PreTrainedTokenizerBase,
        config: VLLMConfig,
        *,
        ranks: Ranks = ALONE,
        whole: Callable[[Tensor], Tensor] = identity,
        logprobs: Callable[[Batch], Tensor] | None = None,
        max_concurrent: int | None = None,
    ) -> None:
        check_mergeable(policy.model)
        self._policy = policy
        self._config = config
        self._ranks = ranks
        self._whole = whole
        self._logprobs = logprobs or (lambda batch: policy.score_in_parts(batch, 2048).logprobs)
        self._stop_tokens = find_stop_tokens(tokenizer, [policy.model.generation_config])
        self._decode = partial(decode, tokenizer)
        self._vocab_size = len(tokenizer)
        self._max_concurrent = max_concurrent or 256
        self._client = VLLMClient(config, max_concurrent=self._max_concurrent)
        self._why_merged: str | None = None
        self._way: str | None = None
        self._applies_adapters = False

    def sample(self, requests: Sequence[Request]) -> list[Trace]:
        """See `Sampler.sample`. Threads of the main rank may call it, even during a sync.

        Raises:
            WeightsLostError: The server needs `sync_weights` first.
        """
        refuse_images(requests)
        return self._sample(requests, self._stop_tokens, is_probe=False)

    def sync_weights(self, version: int) -> dict[str, float]:
        """Send the policy's weights, check them on a probe, and return the gap. All ranks call it.

        Raises:
            ThinkRLError: On all ranks, if the server's log-probs are not the trainer's.
        """
        started = time.perf_counter()
        try:
            metrics = self._sync(version)
        except AdapterError as error:
            logger.warning(str(error))
            self._why_merged = "vLLM could not sample with the adapter"
            metrics = self._sync(version)
        return metrics | {"time/sync": time.perf_counter() - started}

    def close(self) -> None:
        """Leave the server. Calls of `sample` that are in flight end with an error."""
        self._client.close()

    def _sync(self, version: int) -> dict[str, float]:
        attempt = 0
        while True:
            # While a server restarts, the other ranks wait here and not inside a gather.
            info = self._ranks.on_main(self._client.info, "waiting for vLLM")
            dtypes = [info.dtype, self._policy.compute_dtype or self._policy.model.dtype]
            rounding = explained_gap(dtypes, info.is_quantized)
            adapter = self._adapter_for(info)
            try:
                if adapter is not None and not self._applies_adapters:
                    traces = self._try_adapter(version, info, adapter, rounding)
                else:
                    traces = self._probe(version, info, adapter)
                break
            except (ServerError, WeightsLostError) as error:
                if attempt == self._config.retries:
                    raise
                logger.warning(f"{error} Sending the weights again.")
                attempt += 1
        temperatures = torch.full((len(traces),), PROBE_PARAMS.temperature)
        probe = Batch.from_traces(traces, temperature=temperatures)
        logprobs = self._score(probe)

        def judge() -> dict[str, float]:
            engines = [engine.connection.name for engine in self._client.engines]
            try:
                return compare(probe, logprobs, self._config.max_gap or rounding, engines)
            except ThinkRLError as error:
                if adapter is None:
                    raise
                raise AdapterError("With the adapter, vLLM has failed the probe.") from error

        return self._ranks.on_main(judge, "checking vLLM's weights")

    def _adapter_for(self, info: ServerInfo) -> Factors | None:
        """Return the adapter, if it can be sent alone. Say which it is whenever that changes."""
        model = self._policy.model
        if not hasattr(model, "get_base_model"):
            return None
        reason = self._why_merged or why_not_plain_lora(model) or _why_no_room(model, info)
        way = f"merged weights, as {reason}" if reason else "only the adapter"
        if way != self._way:
            self._way = way
            logger.info(f"After each update, vLLM is sent {way}.")
        return None if reason else lora_factors(model, self._whole)

    def _try_adapter(
        self, version: int, info: ServerInfo, adapter: Factors, rounding: float
    ) -> list[Trace]:
        """Probe with a random adapter first.

        vLLM passes over layers whose names it does not know. A new adapter changes nothing and a
        young one less than rounding does, so the probe alone would not notice for a long time.
        """
        disturbed = self._probe(version, info, random_adapter(adapter))
        traces = self._probe(version, info, adapter)
        if any(are_alike(disturbed[own], traces[own], rounding) for own in by_engine(len(traces))):
            raise AdapterError("vLLM loads adapters for this model, but they have no effect.")
        self._applies_adapters = True
        return traces

    def _probe(self, version: int, info: ServerInfo, adapter: Factors | None) -> list[Trace]:
        self._push(version, info, adapter)
        context = min(info.context_length, self._policy.context_length or info.context_length)
        ask = partial(self._sample, probe_requests(self._vocab_size, context), (), is_probe=True)
        return self._ranks.on_main(ask, "probing vLLM")

    def _score(self, probe: Batch) -> Tensor:
        return self._logprobs(probe)

    def _push(self, version: int, info: ServerInfo, adapter: Factors | None) -> None:
        # On a CPU, vLLM keeps a tied head apart. Elsewhere, some models have none to load.
        client, model, with_tied_head = self._client, self._policy.model, info.device == "cpu"
        tensors = None
        if adapter is None:
            tensors = merged_tensors(model, whole=self._whole, with_tied_head=with_tied_head)
            send = partial(client.update_weights, tensors, version)
        else:
            # The server may hold an earlier run's weights, and under QLoRA the base is rounded.
            if not self._ranks.on_main(client.holds_base, "asking vLLM for its weights"):
                tensors = base_tensors(model, whole=self._whole, with_tied_head=with_tied_head)
            send = partial(client.update_adapter, adapter, tensors, version)
        failure = None
        if self._ranks.is_main:
            try:
                send()
            # Any other error may have broken a gather, after which the ranks cannot meet again.
            except ThinkRLError as error:
                failure = error
        if self._ranks.count > 1 and tensors is not None:
            # Every rank must join every gather, even those after a failure.
            deque(tensors, maxlen=0)

        def report() -> None:
            if failure is not None:
                raise failure

        self._ranks.on_main(report, "sending weights to vLLM")

    def _sample(
        self, requests: Sequence[Request], stop_tokens: Collection[int], *, is_probe: bool
    ) -> list[Trace]:
        # The probe is to show all that differs, so it is scored with the trainer's own routing.
        with_experts = self._policy.mixture.replay.is_on and not is_probe
        prompts = [as_prompt(own, stop_tokens, with_experts=with_experts) for own in requests]
        completions = self._client.generate(prompts, urgent=is_probe, everywhere=is_probe)
        return [
            self._trace(request, completion, stop_tokens)
            for request, completion in zip(cycle(requests), completions)
        ]

    def _trace(
        self, request: Request, completion: Completion, stop_tokens: Collection[int]
    ) -> Trace:
        if completion.policy_version is None:
            raise WeightsLostError(
                "vLLM has not been sent the policy's weights. Call sync_weights."
            )
        prompt, params = tuple(request.prompt_ids), request.params
        length, reason = find_end(completion.token_ids, params, stop_tokens, self._decode)
        logprobs = (0.0,) * len(prompt) + completion.logprobs[:length]
        if (experts := completion.routed_experts) is not None:
            num_layers = self._policy.model.config.get_text_config().num_hidden_layers
            experts = self._policy.mixture.replay.from_server(experts, num_layers, len(logprobs))
        return Trace(
            prompt + completion.token_ids[:length],
            (False,) * len(prompt) + (True,) * length,
            None if params.has_penalty else logprobs,
            policy_version=completion.policy_version,
            # Otherwise the server found a stop string, in text that it spaces differently.
            finish_reason=reason or "stop_string",
            routed_experts=experts,
        )


def _why_no_room(model: PreTrainedModel, info: ServerInfo) -> str | None:
    rank = lora_rank(model)
    if rank <= info.max_lora_rank:
        return None
    if rank > LORA_RANKS[-1]:
        return f"vLLM takes no adapter of a rank above {LORA_RANKS[-1]}"
    enough = min(limit for limit in LORA_RANKS if limit >= rank)
    return f"the server does not run with --enable-lora --max-lora-rank {enough}"


def as_prompt(
    request: Request, stop_tokens: Collection[int], *, with_experts: bool = False
) -> Prompt:
    """Return a request as the vLLM client takes it."""
    params = request.params
    return Prompt(
        request.prompt_ids,
        max_new_tokens=params.max_new_tokens,
        temperature=params.temperature,
        top_p=params.top_p,
        top_k=params.top_k,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
        stop_tokens=sorted(stop_tokens),
        stop=params.stop[:_MAX_STOP_STRINGS],
        seed=request.seed,
        group=request.group,
        with_experts=with_experts,
    )
