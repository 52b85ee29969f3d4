"""The plain decoding path: transformers' `generate`, which knows every model's own cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.sampling.token_sampler import Draft, extend_drafts


def decode_plain(policy: CausalPolicy, drafts: Sequence[Draft]) -> None:
    """Write drafts to their end, as one left-padded batch, and one more for each prompt of images.

    `generate` only runs the model. Tokens are drawn by the same code as on the fast path, and
    handed back to it as the single possible choice.
    """
    alike: dict[object, list[Draft]] = {}
    for draft in drafts:
        request = draft.request
        alike.setdefault(request.images and (request.images, request.prompt_ids), []).append(draft)
    for batch in alike.values():
        _generate(policy, batch)


def _image_inputs(policy: CausalPolicy, drafts: Sequence[Draft]) -> dict[str, Tensor]:
    request = drafts[0].request
    if not request.images:
        return {}
    input_ids = torch.tensor([request.prompt_ids] * len(drafts), device=policy.device)
    return policy.image_inputs(input_ids, request.images)


def _generate(policy: CausalPolicy, drafts: Sequence[Draft]) -> None:
    prompts = [list(draft.request.prompt_ids) for draft in drafts]
    width = max(map(len, prompts))
    input_ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    attention_mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        live = [row for row, draft in enumerate(drafts) if draft.finish_reason is None]
        if live:
            extend_drafts([drafts[row] for row in live], logits[live])
        chosen = torch.tensor([[draft.tokens[-1]] for draft in drafts], device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

    def is_finished(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([d.finish_reason is not None for d in drafts], device=tokens.device)

    # `generate` fills unset options from the model's stored ones, which may hold penalties.
    model = policy.transformer
    stored = model.generation_config
    model.generation_config = GenerationConfig(pad_token_id=0)
    try:
        policy.model.generate(
            input_ids=torch.tensor(input_ids, device=policy.device),
            attention_mask=torch.tensor(attention_mask, device=policy.device),
            max_new_tokens=max(draft.request.params.max_new_tokens for draft in drafts),
            do_sample=False,
            use_cache=True,
            logits_processor=[choose],
            stopping_criteria=[is_finished],
            **_image_inputs(policy, drafts),
        )
    finally:
        model.generation_config = stored
