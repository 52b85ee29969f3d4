"""The proof that a server samples from the trainer's weights: both score the same completions."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from thinkrl.data.batch import Batch
from thinkrl.data.records import Trace
from thinkrl.peft.lora_factors import Factors
from thinkrl.sampling.sampler import Request, SamplingParams
from thinkrl.utils.errors import ThinkRLError

# Completions are sampled, not just scored, because vLLM scores a prompt without its prefix cache.
# A high temperature samples unlikely tokens, whose log-probs move most, and tests that setting too.
PROBE_PARAMS = SamplingParams(max_new_tokens=4, temperature=1.5)
_NUM_COMPLETIONS = 8
# vLLM caches only full blocks, which on a CPU hold 128 tokens.
_PROMPT_LENGTH = 160

# The mean gap that rounding explains. docs/vllm.md has the measurements.
_LIMITS = {torch.float16: 0.03, torch.bfloat16: 0.15}
_FLOAT32_LIMIT = 1e-3
_QUANTIZED_LIMIT = 1.0


def probe_requests(vocab_size: int, context_length: int) -> list[Request]:
    """Return the same requests each time, so that a cache left by older weights would be hit."""
    length = min(_PROMPT_LENGTH, context_length - PROBE_PARAMS.max_new_tokens)
    # The ends of a vocabulary hold special tokens, such as placeholders for images.
    tokens = np.random.default_rng(0).integers(vocab_size // 16, vocab_size // 2, length)
    return [Request(tuple(tokens.tolist()), PROBE_PARAMS, seed) for seed in range(_NUM_COMPLETIONS)]


def explained_gap(dtypes: Iterable[torch.dtype], is_quantized: bool) -> float:
    """Return the mean gap that the coarsest of these precisions explains."""
    if is_quantized:
        return _QUANTIZED_LIMIT
    return max(_LIMITS.get(dtype, _FLOAT32_LIMIT) for dtype in dtypes)


def random_adapter(like: Factors) -> Factors:
    """Return an adapter on the same layers that changes their outputs by about a third."""
    generator = torch.Generator().manual_seed(0)

    def draw(factor: Tensor) -> Tensor:
        return torch.randn(factor.shape, generator=generator) / math.sqrt(3 * factor.shape[1])

    return {name: (draw(a), draw(b)) for name, (a, b) in like.items()}


def by_engine(num_traces: int) -> list[slice]:
    """Return where each engine's completions are, if each has answered `probe_requests` in turn."""
    return [slice(i, i + _NUM_COMPLETIONS) for i in range(0, num_traces, _NUM_COMPLETIONS)]


def are_alike(first: Sequence[Trace], second: Sequence[Trace], limit: float) -> bool:
    """Return whether two probes could be of the same weights. Rounding may flip a few tokens."""
    alike = [
        one.token_ids == other.token_ids
        and np.allclose(one.sampler_logprobs or (), other.sampler_logprobs or (), 0, limit)
        for one, other in zip(first, second, strict=True)
    ]
    return 2 * sum(alike) >= len(alike)


def compare(
    probe: Batch, logprobs: Tensor, limit: float, engines: Sequence[str]
) -> dict[str, float]:
    """Return the gap between vLLM's log-probs in `probe` and the trainer's, on the worst engine.

    Raises:
        ThinkRLError: Its mean is above `limit` on one of the `engines`, which are named.
    """
    mask, gaps = probe["loss_mask"], (logprobs.detach().cpu() - probe["sampler_logprobs"]).abs()
    if not gaps[mask].isfinite().all():
        raise ThinkRLError(
            "The model's log-probs are not finite. If this came during training, "
            "lower algorithm.learning_rate."
        )
    means = [float(gaps[rows][mask[rows]].mean()) for rows in by_engine(probe.num_rows)]
    gap, engine = max(zip(means, engines, strict=True))
    if gap > limit:
        raise ThinkRLError(
            f"{engine} has failed the probe. After a weight update, vLLM's log-probs differ from "
            f"the trainer's by {gap:.3g} on average, and the limit is {limit:g}. Check that the "
            "server runs the same architecture and config as model.name. If the gap is expected, "
            "raise rollout.vllm.max_gap."
        )
    return {"sync/gap": gap, "sync/max_gap": float(gaps[mask].max())}
