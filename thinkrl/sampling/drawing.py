"""Choosing each next token, and knowing when to stop. Both decoding paths share this."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from thinkrl.data.records import FinishReason, Trace
from thinkrl.models.head import at_least_float32
from thinkrl.sampling.sampler import Request, SamplingParams
from thinkrl.utils.errors import ThinkRLError


class Draft:
    """An answer that is being written.

    Args:
        request: What to continue, and how.
        stop_tokens: The ids that end an answer.
        decode: Turns ids into text, for finding stop strings.
    """

    def __init__(
        self,
        request: Request,
        stop_tokens: Collection[int],
        decode: Callable[[Sequence[int]], str],
    ) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.finish_reason: FinishReason | None = None
        self.rng = np.random.default_rng(request.seed)
        self._stop_tokens = stop_tokens
        self._decode = decode

    def append(self, token: int, logprob: float) -> None:
        """Add a token, which may finish the answer."""
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in self._stop_tokens:
            self.finish_reason = "stop_token"
        elif any(self._just_wrote(stop) for stop in self.request.params.stop):
            self.finish_reason = "stop_string"
        elif len(self.tokens) == self.request.params.max_new_tokens:
            self.finish_reason = "length"

    def to_trace(self, policy_version: int) -> Trace:
        """Return the prompt and the answer as one sequence."""
        prompt = self.request.prompt_ids
        return Trace(
            token_ids=(*prompt, *self.tokens),
            loss_mask=(False,) * len(prompt) + (True,) * len(self.tokens),
            sampler_logprobs=(0.0,) * len(prompt) + tuple(self.logprobs),
            policy_version=policy_version,
            finish_reason=self.finish_reason,
        )

    def _just_wrote(self, stop: str) -> bool:
        # A token is at least a byte. One more is decoded, as decoding may trim a leading space.
        return stop in self._decode(self.tokens[-len(stop.encode()) - 1 :])


def extend_drafts(drafts: Sequence[Draft], logits: Tensor) -> None:
    """Draw the next token of each draft from its row of `logits` `[R, vocabulary]`."""
    rows_by_params: dict[SamplingParams, list[int]] = {}
    for row, draft in enumerate(drafts):
        rows_by_params.setdefault(draft.request.params, []).append(row)
    logits = at_least_float32(logits)
    for params, rows in rows_by_params.items():
        alike = [drafts[row] for row in rows]
        tokens, logprobs = _draw(
            logits if len(alike) == len(drafts) else logits[rows], alike, params
        )
        for draft, token, logprob in zip(alike, tokens.tolist(), logprobs.tolist(), strict=True):
            if math.isnan(logprob):
                raise ThinkRLError(
                    "The model's logits are not finite. If this came during training, "
                    "lower algorithm.learning_rate."
                )
            draft.append(token, logprob)


def _draw(logits: Tensor, drafts: Sequence[Draft], params: SamplingParams) -> tuple[Tensor, Tensor]:
    temperature = params.temperature or 1.0
    logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    drawn_from = logprobs
    if params.reshapes_distribution:
        seen = [(*draft.request.prompt_ids, *draft.tokens) for draft in drafts]
        drawn_from = reshape_logits(logits, seen, params).log_softmax(-1)
    if params.temperature == 0:
        tokens = drawn_from.argmax(-1, keepdim=True)
    else:
        # Inverting the cumulative distribution takes one random number per row, and no sorting.
        cumulative = drawn_from.exp().cumsum_(-1)
        total = cumulative[:, -1:]
        uniforms = total.new_tensor([[draft.rng.random()] for draft in drafts])
        points = torch.minimum(uniforms * total, total.nextafter(torch.zeros_like(total)))
        tokens = torch.searchsorted(cumulative, points, right=True).clamp_(max=logits.shape[1] - 1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def reshape_logits(logits: Tensor, seen: Sequence[Sequence[int]], params: SamplingParams) -> Tensor:
    """Apply the repetition penalty, temperature, top-k and top-p, in transformers' order.

    Args:
        logits: `[R, vocabulary]`.
        seen: Each row's tokens so far.
        params: The settings.
    """
    if (penalty := params.repetition_penalty) != 1:
        repeated = torch.zeros_like(logits, dtype=torch.bool)
        for row, tokens in enumerate(seen):
            repeated[row, list(set(tokens))] = True
        penalised = torch.where(logits > 0, logits / penalty, logits * penalty)
        logits = torch.where(repeated, penalised, logits)
    logits = logits / (params.temperature or 1.0)
    if 0 < params.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(params.top_k).values[:, -1:], -torch.inf)
    if params.top_p < 1:
        probs, order = logits.softmax(-1).sort(descending=True)
        beyond = probs.cumsum(-1) - probs >= params.top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    return logits
