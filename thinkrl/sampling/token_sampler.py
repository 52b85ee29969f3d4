"""Choosing each next token, and knowing when to stop. Both decoding paths share this."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from thinkrl.data.records import FinishReason, Trace
from thinkrl.models.kernels.head import at_least_float32
from thinkrl.sampling.routed_experts import Experts, joined
from thinkrl.sampling.sampler import Request, SamplingParams
from thinkrl.sampling.stops import wrote_stop_string
from thinkrl.utils.errors import ThinkRLError

NOT_FINITE = (
    "The model's logits are not finite. If this came during training, lower "
    "algorithm.learning_rate. If model.dtype is float16, which some models overflow, set it to "
    "bfloat16 or float32."
)
_BLOCK = 128


class SequenceState:
    """A completion that is being sampled. `decode` gives its text, for the stop strings.

    Attributes:
        experts: The experts of runs of its tokens, the prompt's included, after where each starts.
    """

    def __init__(
        self, request: Request, stop_tokens: Collection[int], decode: Callable[[Sequence[int]], str]
    ) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.experts: list[tuple[int, Experts]] = []
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.rng = np.random.default_rng(request.seed)
        self._stop_tokens = stop_tokens
        self._decode = decode

    def append(self, token: int, logprob: float) -> None:
        """Add a token, which may finish the completion."""
        self.tokens.append(token)
        self.logprobs.append(logprob)
        stops = self.request.params.stop
        if token in self._stop_tokens:
            self.finish_reason = "stop_token"
        elif stops and wrote_stop_string(self.tokens, len(self.tokens), stops, self._decode):
            self.finish_reason = "stop_string"
        elif len(self.tokens) == self.request.params.max_new_tokens:
            self.finish_reason = "length"

    def to_trace(self, policy_version: int) -> Trace:
        """Return the prompt and the completion as one sequence."""
        prompt = self.request.prompt_ids
        return Trace(
            token_ids=(*prompt, *self.tokens),
            loss_mask=(False,) * len(prompt) + (True,) * len(self.tokens),
            sampler_logprobs=(0.0,) * len(prompt) + tuple(self.logprobs),
            policy_version=policy_version,
            finish_reason=self.finish_reason,
            routed_experts=joined(self.experts, len(prompt) + len(self.tokens)),
        )


class TokenSampler:
    """Draws up to `num_steps` tokens a row on the device, and then hands them to the host.

    All that the draws need is copied to the device first, so `draw` never waits for it. A sequence
    that finishes meanwhile is drawn for like the others, and its surplus is dropped.
    """

    def __init__(self, seqs: Sequence[SequenceState], num_steps: int, device: torch.device) -> None:
        rows_by_params: dict[tuple[float, ...], list[int]] = {}
        for row, seq in enumerate(seqs):
            # Limits differ from row to row in an episode's later turns, but do not affect a draw.
            own = seq.request.params
            key = (own.temperature, *own.truncation, own.repetition_penalty)
            rows_by_params.setdefault(key, []).append(row)
        self._seqs = seqs
        self._groups = [_Group(seqs, rows, num_steps, device) for rows in rows_by_params.values()]
        self._tokens: list[Tensor] = []
        self._logprobs: list[Tensor] = []

    def draw(self, logits: Tensor) -> Tensor:
        """Draw a token `[R]` for each row of `logits` `[R, vocabulary]`."""
        logits = at_least_float32(logits)
        if len(self._groups) == 1:
            tokens, logprobs = self._groups[0].draw(logits)
        else:
            logprobs = logits.new_empty(len(logits))
            tokens = torch.empty_like(logprobs, dtype=torch.long)
            for group in self._groups:
                tokens[group.rows], logprobs[group.rows] = group.draw(logits[group.rows])
        self._tokens.append(tokens)
        self._logprobs.append(logprobs)
        return tokens

    def commit(self) -> None:
        """Add what was drawn to the sequences, up to where each finishes."""
        for tokens, logprobs in zip(
            torch.stack(self._tokens).tolist(), torch.stack(self._logprobs).tolist(), strict=True
        ):
            for seq, token, logprob in zip(self._seqs, tokens, logprobs, strict=True):
                if seq.finish_reason is not None:
                    continue
                if math.isnan(logprob):
                    raise ThinkRLError(NOT_FINITE)
                seq.append(token, logprob)


def draw_next(seqs: Sequence[SequenceState], logits: Tensor) -> None:
    """Draw the next token of each sequence from its row of `logits` `[R, vocabulary]`."""
    sampler = TokenSampler(seqs, 1, logits.device)
    sampler.draw(logits)
    sampler.commit()


class _Group:
    """The rows that share their settings, with their random numbers and tokens on the device."""

    def __init__(
        self, seqs: Sequence[SequenceState], rows: list[int], num_steps: int, device: torch.device
    ) -> None:
        seqs = [seqs[row] for row in rows]
        self.rows = torch.tensor(rows, device=device)
        self._params = seqs[0].request.params
        uniforms = np.array([seq.rng.random(num_steps) for seq in seqs])
        self._uniforms = iter(torch.as_tensor(uniforms, device=device).split(1, dim=1))
        self._seen: Tensor | None = None
        if self._params.has_penalty:
            seen = [list({*seq.request.prompt_ids, *seq.tokens}) for seq in seqs]
            width = max(map(len, seen))
            # Padded with a token that the row has seen anyway.
            self._seen = torch.tensor([s + s[:1] * (width - len(s)) for s in seen], device=device)

    def draw(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        params = self._params
        temperature = params.temperature or 1.0
        scaled = logits if temperature == 1 else logits / temperature
        if params.has_penalty:
            logprobs = scaled.log_softmax(-1)
            drawn_from = reshape_logits(logits, self._seen, params).log_softmax(-1)
        else:
            truncated = params.truncation(scaled) if params.temperature else scaled
            logprobs = drawn_from = truncated.log_softmax(-1)
        if params.temperature == 0:
            tokens = drawn_from.argmax(-1, keepdim=True)
        else:
            tokens = invert_cumulative(drawn_from, next(self._uniforms))
        if self._seen is not None:
            self._seen = torch.cat([self._seen, tokens], dim=1)
        return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def invert_cumulative(logprobs: Tensor, uniforms: Tensor) -> Tensor:
    """Return tokens `[R, 1]`. This takes one random number per row, and no sorting.

    A running sum over a whole vocabulary is slow, so a block is chosen first, then a token in it.
    """
    # On a CPU, torch's softmax is faster than its exp.
    vocab_size, probs = logprobs.shape[1], logprobs.softmax(1)
    if vocab_size % _BLOCK:
        probs = torch.nn.functional.pad(probs, (0, -vocab_size % _BLOCK))
    blocks = probs.unflatten(1, (-1, _BLOCK))
    block_probs = blocks.sum(2)
    ends = block_probs.double().cumsum(1)
    points = uniforms * ends[:, -1:]
    block = _first_beyond(ends, points)
    points = (points - ends.gather(1, block) + block_probs.gather(1, block)).clamp_(min=0)
    inner = blocks.take_along_dim(block[:, :, None], 1)[:, 0].double().cumsum(1)
    return (block * _BLOCK + _first_beyond(inner, points)).clamp_(max=vocab_size - 1)


def _first_beyond(sums: Tensor, points: Tensor) -> Tensor:
    """Return where each row's running sum passes its point; never at a term that is 0."""
    points = torch.minimum(points, sums[:, -1:] * (1 - 1e-12))
    return torch.searchsorted(sums, points, right=True).clamp_(max=sums.shape[1] - 1)


def reshape_logits(logits: Tensor, seen: Tensor | None, params: SamplingParams) -> Tensor:
    """Apply the repetition penalty, then the temperature, then the truncation.

    Args:
        logits: `[R, vocabulary]`.
        seen: `[R, any]`, each row's tokens so far, or None if there is no penalty.
        params: The settings.
    """
    if seen is not None:
        penalty = params.repetition_penalty
        # An image's virtual ids fold back onto its placeholder token.
        seen = seen % logits.shape[1]
        repeated = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, seen, True)
        penalised = torch.where(logits > 0, logits / penalty, logits * penalty)
        logits = torch.where(repeated, penalised, logits)
    return params.truncation(logits / (params.temperature or 1.0))
