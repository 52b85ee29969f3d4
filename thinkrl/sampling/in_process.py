"""What the samplers that run the policy themselves share."""

from collections.abc import Collection, Sequence
from typing import Any, Generic, TypeVar

import torch
from transformers import PreTrainedTokenizerBase

from thinkrl.models.policies.budget import CPU_BUDGET, GPU_BUDGET
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.sampling.sampler import Request
from thinkrl.utils.errors import InputError
from thinkrl.utils.tokenizer import find_stop_tokens

PolicyT = TypeVar("PolicyT", bound=TransformerPolicy)

_CPU_ROWS, _GPU_ROWS = 64, 256


class InProcessSampler(Generic[PolicyT]):
    """Holds the policy and the limits. `LocalSampler` describes the arguments."""

    def __init__(
        self,
        policy: PolicyT,
        tokenizer: PreTrainedTokenizerBase,
        *,
        stop_tokens: Collection[int] | None = None,
        max_concurrent: int | None = None,
        max_tokens: int | None = None,
    ) -> None:
        self._policy, self._tokenizer = policy, tokenizer
        if stop_tokens is None:
            stop_tokens = find_stop_tokens(tokenizer, self._configs_with_stop_tokens())
        self._stop_tokens = stop_tokens
        self._max_concurrent = max_concurrent or default_max_concurrent(policy.device)
        self._max_tokens = max_tokens or (CPU_BUDGET if policy.device.type == "cpu" else GPU_BUDGET)
        self._version = 0

    def sync_weights(self, version: int) -> dict[str, float]:
        """Mark later traces with `version`. The weights are shared, so nothing is copied."""
        self._version = version
        return {}

    def _configs_with_stop_tokens(self) -> list[Any]:
        return [self._policy.model.generation_config]

    def _check(self, requests: Sequence[Request]) -> None:
        if not all(request.prompt_ids for request in requests):
            raise InputError("A prompt needs at least one token.")


def default_max_concurrent(device: torch.device) -> int:
    """Return how many completions are sampled at a time, if the user does not say."""
    return _CPU_ROWS if device.type == "cpu" else _GPU_ROWS
