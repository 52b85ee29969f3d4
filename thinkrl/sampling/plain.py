"""The plain decoding path: the model's own `generate`, over padded batches."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from thinkrl.models.patching import overridden
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.models.vision.policy import VisionPolicy
from thinkrl.sampling.budget import plain_cache_bytes
from thinkrl.sampling.token_sampler import SequenceState, draw_next
from thinkrl.utils.errors import InputError


def plain_batches(
    policy: CausalPolicy,
    seqs: Sequence[SequenceState],
    max_rows: int,
    max_bytes: int,
    *,
    can_pad: bool,
) -> Iterator[list[SequenceState]]:
    """Yield batches of prompts of similar lengths, each within `max_bytes` or of a single row."""
    alike: dict[tuple[int, int], list[SequenceState]] = {}
    highest = max((seq.request.params.max_new_tokens for seq in seqs), default=0)
    for seq in sorted(seqs, key=lambda seq: len(seq.request.prompt_ids)):
        length, limit = len(seq.request.prompt_ids), seq.request.params.max_new_tokens
        # A finished row is carried until the last ends, which must be within the model's context.
        if length + highest <= (policy.context_length or math.inf):
            limit = highest
        alike.setdefault((0 if can_pad else length, limit), []).append(seq)
    activations = policy.activation_bytes.layer
    cache_bytes = cache(partial(plain_cache_bytes, policy))
    for (_, limit), rows in alike.items():
        batch: list[SequenceState] = []
        for seq in rows:
            # `generate` prefills a whole batch at once, and cannot let a row go before the last.
            width = len(seq.request.prompt_ids)
            per_row = cache_bytes(width + limit) + width * activations
            if batch and (len(batch) == max_rows or (len(batch) + 1) * per_row > max_bytes):
                yield batch
                batch = []
            batch.append(seq)
        yield batch


def decode_plain(policy: CausalPolicy, seqs: Sequence[SequenceState]) -> None:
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
    def choose(logits: Tensor) -> list[int]:
        live = [row for row, seq in enumerate(seqs) if seq.finish_reason is None]
        if live:
            draw_next([seqs[row] for row in live], logits[live])
        return [seq.tokens[-1] for seq in seqs]

    def is_finished(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([s.finish_reason is not None for s in seqs], device=tokens.device)

    generate_with(
        policy,
        [seq.request.prompt_ids for seq in seqs],
        choose,
        padding=0,
        max_new_tokens=max(seq.request.params.max_new_tokens for seq in seqs),
        stopping_criteria=[is_finished],
        **_image_inputs(policy, seqs),
    )


def generate_with(
    policy: CausalPolicy,
    prompts: Sequence[Sequence[int]],
    choose: Callable[[Tensor], list[int]],
    padding: int,
    **options: Any,
) -> None:
    """Call `generate` with `options`. `choose` turns logits `[R, vocabulary]` into next tokens."""
    width = max(map(len, prompts))
    input_ids = [[padding] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    attention_mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]

    def force(_: Tensor, logits: Tensor) -> Tensor:
        chosen = torch.tensor(choose(logits), device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    # `generate` fills unset options from the model's stored ones, which may hold penalties.
    with overridden([(policy.transformer, "generation_config", GenerationConfig(pad_token_id=0))]):
        policy.model.generate(
            input_ids=torch.tensor(input_ids, device=policy.device),
            attention_mask=torch.tensor(attention_mask, device=policy.device),
            do_sample=False,
            use_cache=True,
            logits_processor=[force],
            **options,
        )
