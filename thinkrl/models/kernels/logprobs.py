"""Log-probs under any language model's head, on either path, without `[tokens, vocabulary]`."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from thinkrl.models.kernels.head import LogitTransform, at_least_float32, chunked_logprobs
from thinkrl.models.patching import run_checkpointed

# Logits held at a time. Each chunk of tokens reads the whole head, so it should not be small.
_CPU_CHUNK, _GPU_CHUNK = 2**24, 2**26


def token_logprobs(
    model: PreTrainedModel,
    transform: LogitTransform | None,
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
    *,
    with_entropy: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Score `targets` from the inputs of the model's head.

    A linear head goes in slices of the vocabulary. Any other, as under an adapter, takes a few
    tokens at a time. Either way, the backward pass computes the logits again.

    Args:
        model: A language model, without peft's wrapper.
        transform: What it does to the head's outputs, or None if only the model can do that.
        hidden: `[N, hidden]`.
        targets: `[N]` token ids.
        temperature: What the logits are divided by.
        with_entropy: Also return each distribution's entropy.

    Returns:
        Log-probs `[N]`, and entropies `[N]` or None. Both are differentiable.
    """
    head = model.get_output_embeddings()
    if transform and type(head) is nn.Linear and head.weight.device == hidden.device:
        return chunked_logprobs(
            hidden, head, targets, temperature, transform=transform, with_entropy=with_entropy
        )
    to_logits = partial(_own_logits, model) if transform is None else partial(_run, head, transform)

    def score(rows: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        return logprobs_from_logits(to_logits(rows), tokens, temperature, with_entropy)

    vocabulary = model.config.get_text_config().vocab_size
    size = max(1, (_CPU_CHUNK if hidden.is_cpu else _GPU_CHUNK) // vocabulary)
    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    logprobs, entropy = zip(
        *(run_checkpointed(model, model.config, score, *c) for c in chunks), strict=True
    )
    return torch.cat(logprobs), torch.cat(entropy) if with_entropy else None


def _run(head: nn.Module, transform: LogitTransform, hidden: Tensor) -> Tensor:
    return transform(head(hidden))


def _own_logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """Run the model on one token, and swap that token's state for these at the head."""
    token = torch.zeros(1, 1, dtype=torch.long, device=hidden.device)
    with model.get_output_embeddings().register_forward_pre_hook(lambda *_: hidden[None]):
        logits: Tensor = model(input_ids=token, use_cache=False, return_dict=True).logits[0]
    return logits


def logprobs_from_logits(
    logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """Return what `token_logprobs` does, from `[N, vocabulary]`."""
    logprobs = (at_least_float32(logits.to(targets.device)) / temperature).log_softmax(-1)
    chosen = logprobs.gather(1, targets[:, None])[:, 0]
    if not with_entropy:
        return chosen, None
    # A token that the model rules out has minus infinity.
    return chosen, -(logprobs.exp() * logprobs.clamp(min=torch.finfo(chosen.dtype).min)).sum(-1)
