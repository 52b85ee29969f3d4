"""Noting the experts that the local sampler's passes choose, for router replay."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinkrl.models.attention.layers import TokenMixing
from thinkrl.models.policies.causal import CausalPolicy

Experts = NDArray[np.signedinteger]
"""`[tokens, layers, k]`."""


class ExpertLog:
    """Runs a policy's passes, and keeps their choices of experts if the policy replays them.

    Args:
        policy: The model.
        max_rows: The most rows in a decoding pass.
    """

    def __init__(self, policy: CausalPolicy, max_rows: int) -> None:
        self._policy, self._replay, self._max_rows = policy, policy.mixture.replay, max_rows
        self._latest: Tensor | None = None
        self._steps: list[Tensor] = []

    def prefill(
        self, token_ids: Tensor, positions: Tensor, mixing: TokenMixing
    ) -> tuple[Tensor, Experts | None]:
        """Return the hidden states of `[N]` tokens, and their experts."""
        hidden, choices = self._run(token_ids, positions, mixing)
        return hidden, None if choices is None else self._on_the_host(choices)

    def decode(self, token_ids: Tensor, positions: Tensor, mixing: TokenMixing) -> Tensor:
        """Return the hidden states alone. A CUDA graph can record this."""
        hidden, choices = self._run(token_ids, positions, mixing)
        if choices is not None:
            if self._latest is None:
                # A graph's first pass is not recorded, so all its replays find this in place.
                self._latest = choices.new_empty(self._max_rows, *choices.shape[1:])
            self._latest[: len(choices)].copy_(choices)
        return hidden

    def keep_step(self, num_rows: int) -> None:
        """Set the choices of the last decoding pass aside, on the device."""
        if self._latest is not None:
            self._steps.append(self._latest[:num_rows].clone())

    def take_steps(self) -> Sequence[Experts]:
        """Return the experts of each row in the steps that were kept, in one transfer."""
        steps, self._steps = self._steps, []
        return list(self._on_the_host(torch.stack(steps, 1))) if steps else []

    def _run(
        self, token_ids: Tensor, positions: Tensor, mixing: TokenMixing
    ) -> tuple[Tensor, Tensor | None]:
        if not self._replay.is_on:
            return self._policy.hidden_states(token_ids, positions, mixing), None
        with self._replay.noting(len(token_ids)) as choices:
            hidden = self._policy.hidden_states(token_ids, positions, mixing)
        return hidden, choices[0] if choices else None

    def _on_the_host(self, choices: Tensor) -> Experts:
        return choices.cpu().numpy().astype(self._replay.dtype)


def joined(parts: Sequence[tuple[int, Experts]], length: int) -> Experts | None:
    """Return the experts of a sequence from `(start, experts)`, with -1 for its last token.

    After a preemption, tokens are computed again. The earlier pass counts, as it gave the log-prob.
    """
    if not parts:
        return None
    experts = np.full((length, *parts[0][1].shape[1:]), -1, parts[0][1].dtype)
    for start, part in reversed(parts):
        stop = min(start + len(part), length - 1)
        experts[start:stop] = part[: stop - start]
    return experts
