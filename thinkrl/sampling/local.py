"""Sampling in the trainer's own process, from the very weights that it trains."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from thinkrl.data.records import Trace
from thinkrl.models.patching import overridden
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.models.vision.policy import VisionPolicy
from thinkrl.sampling.in_process import InProcessSampler
from thinkrl.sampling.prepacking import prepacked_linears
from thinkrl.sampling.sampler import Request, SamplingParams
from thinkrl.sampling.shared_prefix import SharedPrefixDecoder
from thinkrl.sampling.token_sampler import SequenceState, draw_next
from thinkrl.utils.errors import InputError
from thinkrl.utils.tokenizer import decode


class LocalSampler(InProcessSampler[CausalPolicy]):
    """A `Sampler` that runs the policy itself, on the fast path where the policy takes it.

    Args:
        policy: The model.
        tokenizer: Its tokenizer, for stop tokens and stop strings.
        stop_tokens: The ids that end a completion, in place of those that the model declares.
        max_concurrent: The most completions in flight. By default it suits the device.
        max_tokens: The most prompt tokens in one forward pass of the fast path. Likewise.
    """

    def sample(self, requests: Sequence[Request]) -> list[Trace]:
        self._check(requests)
        seqs = [SequenceState(request, self._stop_tokens, self._decode) for request in requests]
        if not seqs:
            return []
        longest = max(len(r.prompt_ids) + r.params.max_new_tokens for r in requests)
        with torch.no_grad(), self._policy.running():
            if self._policy.is_fast_for(longest):
                self._decode_fast(seqs)
            else:
                for batch in self._plain_batches(seqs):
                    _decode_plain(self._policy, batch)
        return [seq.to_trace(self._version) for seq in seqs]

    def _decode(self, token_ids: Sequence[int]) -> str:
        return decode(self._tokenizer, token_ids)

    def _decode_fast(self, seqs: Sequence[SequenceState]) -> None:
        policy, num_passes = self._policy, max(s.request.params.max_new_tokens for s in seqs)
        # Packing costs about as much as it saves in five passes, and cannot be compiled.
        packs = num_passes >= 8 and not policy.compiles
        with prepacked_linears(policy.model) if packs else nullcontext():
            SharedPrefixDecoder(policy, seqs, self._max_concurrent, self._max_tokens).run()

    def _plain_batches(self, seqs: Sequence[SequenceState]) -> list[list[SequenceState]]:
        alike: dict[tuple[int, int], list[SequenceState]] = {}
        for seq in sorted(seqs, key=lambda seq: len(seq.request.prompt_ids)):
            length = 0 if self._can_pad else len(seq.request.prompt_ids)
            # With one limit per batch, no finished row is carried beyond the model's context.
            alike.setdefault((length, seq.request.params.max_new_tokens), []).append(seq)
        size = self._max_concurrent if self._can_batch else 1
        return [rows[i : i + size] for rows in alike.values() for i in range(0, len(rows), size)]

    @cached_property
    def _can_pad(self) -> bool:
        """Left padding disturbs some recurrent models, and adapters with virtual tokens."""
        return self._is_undisturbed_by((5, 6, 7, 8, 9, 3, 4))

    @cached_property
    def _can_batch(self) -> bool:
        return self._can_pad or self._is_undisturbed_by((5, 6))

    def _is_undisturbed_by(self, other_prompt: tuple[int, ...]) -> bool:
        params = SamplingParams(max_new_tokens=2, temperature=0)
        alone, other, beside = (
            SequenceState(Request(prompt, params), (), self._decode)
            for prompt in ((3, 4), other_prompt, (3, 4))
        )
        _decode_plain(self._policy, [alone])
        _decode_plain(self._policy, [other, beside])
        tolerance = 1e-4 if torch.finfo(self._policy.precision).bits >= 32 else 5e-2
        pairs = zip(alone.logprobs, beside.logprobs, strict=True)
        return all(math.isclose(a, b, abs_tol=tolerance) for a, b in pairs)


def _decode_plain(policy: CausalPolicy, seqs: Sequence[SequenceState]) -> None:
    """Decode by `generate`, which knows every model's own cache, in a batch for each image prompt.

    It only runs the model, on left-padded rows. Tokens are drawn as on the fast path, and handed
    back to it as the single possible choice.
    """
    alike: dict[object, list[SequenceState]] = {}
    for seq in seqs:
        request = seq.request
        alike.setdefault(request.images and (request.images, request.prompt_ids), []).append(seq)
    for batch in alike.values():
        _generate(policy, batch)


def _image_inputs(policy: CausalPolicy, seqs: Sequence[SequenceState]) -> dict[str, Tensor]:
    request = seqs[0].request
    if not request.images:
        return {}
    if not isinstance(policy, VisionPolicy):
        raise InputError("A request has images, but the model takes only text.")
    input_ids = torch.tensor([request.prompt_ids] * len(seqs), device=policy.device)
    return policy.image_inputs(input_ids, request.images)


def _generate(policy: CausalPolicy, seqs: Sequence[SequenceState]) -> None:
    prompts = [list(seq.request.prompt_ids) for seq in seqs]
    width = max(map(len, prompts))
    input_ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    attention_mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        live = [row for row, seq in enumerate(seqs) if seq.finish_reason is None]
        if live:
            draw_next([seqs[row] for row in live], logits[live])
        chosen = torch.tensor([[seq.tokens[-1]] for seq in seqs], device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

    def is_finished(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([s.finish_reason is not None for s in seqs], device=tokens.device)

    # `generate` fills unset options from the model's stored ones, which may hold penalties.
    with overridden([(policy.transformer, "generation_config", GenerationConfig(pad_token_id=0))]):
        policy.model.generate(
            input_ids=torch.tensor(input_ids, device=policy.device),
            attention_mask=torch.tensor(attention_mask, device=policy.device),
            max_new_tokens=max(seq.request.params.max_new_tokens for seq in seqs),
            do_sample=False,
            use_cache=True,
            logits_processor=[choose],
            stopping_criteria=[is_finished],
            **_image_inputs(policy, seqs),
        )
