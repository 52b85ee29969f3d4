"""Sampling on a vLLM server, which is sent the policy's weights."""

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from thinkrl.data.batch import Batch
from thinkrl.data.records import Trace
from thinkrl.engine.ranks import ALONE, Ranks
from thinkrl.integration.vllm.bridge import choose_bridge
from thinkrl.integration.vllm_client import (
    Completion,
    Prompt,
    ServerError,
    VLLMClient,
    VLLMConfig,
    WeightsLostError,
)
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.peft.merging import check_mergeable, identity, merged_tensors
from thinkrl.sampling.probe import PROBE_PARAMS, compare, explained_gap, probe_requests
from thinkrl.sampling.sampler import Request, refuse_images
from thinkrl.sampling.token_sampler import SequenceState
from thinkrl.utils.errors import InputError, ThinkRLError
from thinkrl.utils.logging import logger
from thinkrl.utils.tokenizer import decode, find_stop_tokens

# vLLM's limit. Further stop strings end a completion all the same, once it has come back.
_MAX_STOP_STRINGS = 4


def check_server(
    config: VLLMConfig, max_length: int | None = None, quantization: str | None = None
) -> None:
    """Wait for the server, and check that it can be trained against.

    It needs room for `max_length` tokens. `quantization` is that of the trainer's checkpoint.
    """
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
    info.check_length(max_length or 0)


class VLLMSampler:
    """A `Sampler` that has a vLLM server write the completions. Only the main rank talks to it.

    Under top-p, top-k or a repetition penalty, traces have no `sampler_logprobs`. vLLM gives them
    only after those steps, where an importance weight would take the cut for a mismatch.

    Args:
        policy: The model whose weights are sent.
        tokenizer: Its tokenizer, for stop tokens and stop strings.
        config: The server.
        ranks: The processes of the job. Only the trainer passes this, and the next two.
        whole: Gives the full tensor of a parameter that may be sharded. All ranks call it together.
        logprobs: Gives the trainer's `[B, T]` log-probs of a batch. All ranks call it together.
        max_concurrent: The most completions that are asked for at a time.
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
        self._client = VLLMClient(config, max_concurrent=max_concurrent or 256)

    def sample(self, requests: Sequence[Request]) -> list[Trace]:
        """See `Sampler.sample`. Threads of the main rank may call it, even during a sync.

        Raises:
            WeightsLostError: The server needs `sync_weights` first.
        """
        refuse_images(requests)
        return self._sample(requests, self._stop_tokens, urgent=False)

    def sync_weights(self, version: int) -> dict[str, float]:
        """Send the policy's weights, check them on a probe, and return the gap. All ranks call it.

        Raises:
            ThinkRLError: On all ranks, if the server's log-probs are not the trainer's.
        """
        started, attempt = time.perf_counter(), 0
        while True:
            # While a server restarts, the other ranks wait here and not inside a gather.
            info = self._ranks.on_main(self._client.info, "waiting for vLLM")
            context = min(info.context_length, self._policy.context_length or info.context_length)
            requests = probe_requests(self._vocab_size, context)
            try:
                # On a CPU, vLLM keeps a tied head apart. Elsewhere, some models have none to load.
                self._push(version, with_tied_head=info.device == "cpu")
                ask = partial(self._sample, requests, (), urgent=True)
                traces = self._ranks.on_main(ask, "probing vLLM")
                break
            except (ServerError, WeightsLostError) as error:
                if attempt == self._config.retries:
                    raise
                logger.warning(f"{error} Sending the weights again.")
                attempt += 1
        temperatures = torch.full((len(traces),), PROBE_PARAMS.temperature)
        probe = Batch.from_traces(traces, temperature=temperatures)
        dtypes = [info.dtype, self._policy.compute_dtype or self._policy.model.dtype]
        limit = self._config.max_gap or explained_gap(dtypes, info.is_quantized)
        judge = partial(compare, probe, self._logprobs(probe), limit)
        metrics = self._ranks.on_main(judge, "checking vLLM's weights")
        return metrics | {"time/sync": time.perf_counter() - started}

    def close(self) -> None:
        """Leave the server. Calls of `sample` that are in flight end with an error."""
        self._client.close()

    def _push(self, version: int, *, with_tied_head: bool) -> None:
        tensors = merged_tensors(
            self._policy.model, whole=self._whole, with_tied_head=with_tied_head
        )
        failure = None
        if self._ranks.is_main:
            try:
                self._client.update_weights(tensors, version)
            # Any other error may have broken a gather, after which the ranks cannot meet again.
            except ThinkRLError as error:
                failure = error
        if self._ranks.count > 1:
            # Every rank must join every gather, even those after a failure.
            deque(tensors, maxlen=0)

        def report() -> None:
            if failure is not None:
                raise failure

        self._ranks.on_main(report, "sending weights to vLLM")

    def _sample(
        self, requests: Sequence[Request], stop_tokens: Collection[int], *, urgent: bool
    ) -> list[Trace]:
        prompts = [as_prompt(request, stop_tokens) for request in requests]
        completions = self._client.generate(prompts, urgent=urgent)
        return [
            _trace(SequenceState(request, stop_tokens, self._decode), completion)
            for request, completion in zip(requests, completions, strict=True)
        ]


def as_prompt(request: Request, stop_tokens: Collection[int]) -> Prompt:
    """Return a request as the vLLM client takes it."""
    params = request.params
    return Prompt(
        request.prompt_ids,
        max_new_tokens=params.max_new_tokens,
        temperature=params.temperature,
        top_p=params.top_p,
        top_k=params.top_k,
        repetition_penalty=params.repetition_penalty,
        stop_tokens=sorted(stop_tokens),
        stop=params.stop[:_MAX_STOP_STRINGS],
        seed=request.seed,
    )


def _trace(seq: SequenceState, completion: Completion) -> Trace:
    if completion.policy_version is None:
        raise WeightsLostError("vLLM has not been sent the policy's weights. Call sync_weights.")
    # Replaying the tokens ends the completion exactly where the in-process sampler would.
    for token, logprob in zip(completion.token_ids, completion.logprobs, strict=True):
        seq.append(token, logprob)
        if seq.finish_reason:
            break
    else:
        # The server found a stop string, in text that it spaces differently.
        seq.finish_reason = "stop_string"
    trace = seq.to_trace(completion.policy_version)
    is_reshaped = seq.request.params.reshapes_distribution
    return replace(trace, sampler_logprobs=None) if is_reshaped else trace
