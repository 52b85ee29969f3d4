"""Sampling in the trainer's own process, from the very weights that it trains."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property

import torch

from thinkrl.data.records import Trace
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.sampling.in_process import InProcessSampler
from thinkrl.sampling.plain import decode_plain
from thinkrl.sampling.prepacking import prepacked_linears
from thinkrl.sampling.sampler import Request, SamplingParams
from thinkrl.sampling.shared_prefix import SharedPrefixDecoder
from thinkrl.sampling.token_sampler import Draft
from thinkrl.utils.tokenizer import decode


class LocalSampler(InProcessSampler[CausalPolicy]):
    """A `Sampler` that runs the policy itself, on the fast path where the policy takes it.

    Args:
        policy: The model.
        tokenizer: Its tokenizer, for stop tokens and stop strings.
        stop_tokens: The ids that end an answer, in place of those that the model declares.
        max_concurrent: The most answers that are written at a time. By default it suits the device.
        max_tokens: The most prompt tokens in one forward pass of the fast path. Likewise.
    """

    def sample(self, requests: Sequence[Request]) -> list[Trace]:
        self._check(requests)
        drafts = [Draft(request, self._stop_tokens, self._decode) for request in requests]
        if not drafts:
            return []
        longest = max(len(r.prompt_ids) + r.params.max_new_tokens for r in requests)
        with torch.no_grad(), self._policy.running():
            if self._policy.is_fast_for(longest):
                self._decode_fast(drafts)
            else:
                for batch in self._plain_batches(drafts):
                    decode_plain(self._policy, batch)
        return [draft.to_trace(self._version) for draft in drafts]

    def _decode(self, token_ids: Sequence[int]) -> str:
        return decode(self._tokenizer, token_ids)

    def _decode_fast(self, drafts: Sequence[Draft]) -> None:
        policy, num_passes = self._policy, max(d.request.params.max_new_tokens for d in drafts)
        # Packing costs about as much as it saves in five passes, and cannot be compiled.
        packs = num_passes >= 8 and not policy.compiles
        with prepacked_linears(policy.model) if packs else nullcontext():
            SharedPrefixDecoder(policy, drafts, self._max_concurrent, self._max_tokens).run()

    def _plain_batches(self, drafts: Sequence[Draft]) -> list[list[Draft]]:
        alike: dict[tuple[int, int], list[Draft]] = {}
        for draft in sorted(drafts, key=lambda draft: len(draft.request.prompt_ids)):
            length = 0 if self._can_pad else len(draft.request.prompt_ids)
            # With one limit per batch, no finished row is carried beyond the model's context.
            alike.setdefault((length, draft.request.params.max_new_tokens), []).append(draft)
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
            Draft(Request(prompt, params), (), self._decode)
            for prompt in ((3, 4), other_prompt, (3, 4))
        )
        decode_plain(self._policy, [alone])
        decode_plain(self._policy, [other, beside])
        tolerance = 1e-4 if torch.finfo(self._policy.precision).bits >= 32 else 5e-2
        pairs = zip(alone.logprobs, beside.logprobs, strict=True)
        return all(math.isclose(a, b, abs_tol=tolerance) for a, b in pairs)
