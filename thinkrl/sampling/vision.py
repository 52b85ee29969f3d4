"""Sampling completions to prompts with images."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from thinkrl.data.images import Image
from thinkrl.data.records import Trace
from thinkrl.models.vision.policy import VisionPolicy
from thinkrl.sampling.local import LocalSampler
from thinkrl.sampling.sampler import Request

# The features of this many prompts are on the device at a time.
_PROMPTS_AT_A_TIME = 64


class VisionSampler(LocalSampler):
    """A `LocalSampler` for a `VisionPolicy`, whose requests may have images.

    On the fast path, it continues the prompts under the policy's virtual ids. So a group's image
    is encoded, prefilled and stored once.
    """

    _policy: VisionPolicy

    def sample(self, requests: Sequence[Request]) -> list[Trace]:
        """See `Sampler.sample`. Each trace has its request's images, and real token ids."""
        traces: dict[int, Trace] = {}
        for wave in _waves(requests):
            for index, trace in zip(wave, self._sample([requests[i] for i in wave]), strict=True):
                prompt, images = requests[index].prompt_ids, requests[index].images
                token_ids = prompt + trace.token_ids[len(prompt) :]
                traces[index] = replace(trace, token_ids=token_ids, images=images)
        return [traces[index] for index in range(len(requests))]

    def _sample(self, requests: Sequence[Request]) -> list[Trace]:
        rows = [request.images for request in requests]
        longest = max(len(r.prompt_ids) + r.params.max_new_tokens for r in requests)
        if not any(rows) or not self._policy.is_fast_for(longest):
            return super().sample(requests)
        prompts = self._policy.virtual_ids((request.prompt_ids for request in requests), rows)
        virtual = [
            replace(request, prompt_ids=tuple(prompt), images=())
            for request, prompt in zip(requests, prompts, strict=True)
        ]
        # In another call, the same virtual ids stand for other images.
        with self.keeping_cache(is_reused=False), torch.no_grad(), self._policy.showing(rows):
            return super().sample(virtual)


def _waves(requests: Sequence[Request]) -> Iterator[list[int]]:
    """Yield the requests' indices in parts, with those of the same images together."""
    alike: dict[tuple[Image, ...], list[int]] = {}
    for index, request in enumerate(requests):
        alike.setdefault(request.images, []).append(index)
    groups = list(alike.values())
    for start in range(0, len(groups), _PROMPTS_AT_A_TIME):
        yield [index for group in groups[start : start + _PROMPTS_AT_A_TIME] for index in group]
