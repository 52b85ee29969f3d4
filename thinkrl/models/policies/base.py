"""What an algorithm needs from a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from thinkrl.data.batch import Batch

Quantity = Literal[
    "logprobs",
    "entropy",
    "values",
    "rewards",
    "loop_logprobs",
    "exit_probs",
    "ranks",
    "divergence",
    "teacher_kl",
]
"""What a policy can be asked for. `Scores` describes each."""


@dataclass(frozen=True)
class Scores:
    """Per-token quantities, each `[B, T, ...]` and 0 outside the loss mask.

    Position t describes token t. Reading a quantity that was not asked for is an error.

    Attributes:
        quantities: Those that were asked for, by name.
    """

    quantities: dict[Quantity, Tensor]

    @property
    def logprobs(self) -> Tensor:
        """The log-prob of token t, given the tokens before it."""
        return self.quantities["logprobs"]

    @property
    def entropy(self) -> Tensor:
        """The entropy of the distribution that token t was drawn from."""
        return self.quantities["entropy"]

    @property
    def values(self) -> Tensor:
        """A critic's value of the state before token t."""
        return self.quantities["values"]

    @property
    def rewards(self) -> Tensor:
        """A reward model's score of the sequence up to and including token t."""
        return self.quantities["rewards"]

    @property
    def loop_logprobs(self) -> Tensor:
        """`[B, T, loops]`: the log-prob of token t after each loop of a looped model."""
        return self.quantities["loop_logprobs"]

    @property
    def exit_probs(self) -> Tensor:
        """`[B, T, loops]`: the chance that a looped model's gate exits at each loop for token t."""
        return self.quantities["exit_probs"]

    @property
    def ranks(self) -> Tensor:
        """`[B, T, passes]`: how deep a diffusion model's rank head takes token t to lie in code."""
        return self.quantities["ranks"]

    @property
    def divergence(self) -> Tensor:
        """The divergence from the teacher, of the distribution that token t was drawn from."""
        return self.quantities["divergence"]

    @property
    def teacher_kl(self) -> Tensor:
        """The same for the reverse KL, without a gradient. It comes with `divergence`."""
        return self.quantities["teacher_kl"]


BYTES_PER_FEATURE = 3.5
"""A layer stores about this much for each number that enters or leaves a matmul."""


class ActivationBytes(NamedTuple):
    """The memory of one token in a training pass.

    Attributes:
        stored: Without activation checkpointing.
        checkpoints: With it, the layers' inputs, which can be offloaded to the host.
        layer: With it, what one layer holds in the backward pass.
    """

    stored: int
    checkpoints: int
    layer: int

    def divided(self, tensor: int, context: int) -> "ActivationBytes":
        """Return one rank's share, under tensor and context parallelism of these sizes."""
        # About a third is as wide as the residual stream, which tensor parallelism leaves whole.
        share = (1 + 2 / tensor) / 3 / context
        return ActivationBytes(
            math.ceil(self.stored * share), self.checkpoints // context, int(self.layer * share)
        )


ScoreHook = Callable[[Callable[[], dict[Quantity, Tensor]]], dict[Quantity, Tensor]]
"""Takes a function that scores a batch, calls it once, and returns its tensors."""


def _with_score_hook(score: Callable[..., Scores]) -> Callable[..., Scores]:
    @wraps(score)
    def hooked(policy: "Policy", *args: Any, **kwargs: Any) -> Scores:
        if (hook := policy._score_hook) is None:
            return score(policy, *args, **kwargs)
        # An override may call `super().score`, which is inside the hook already.
        policy._score_hook = None
        try:
            return Scores(hook(lambda: score(policy, *args, **kwargs).quantities))
        finally:
            policy._score_hook = hook

    vars(hooked)["is_hooked"] = True
    return hooked


class Policy(nn.Module, ABC):
    """A model that scores token sequences. Logits and packing never leave it."""

    _token_budget: int | None = None
    _room: float = math.inf
    _most_on_any_rank: Callable[[int], int] | None = None
    _score_hook: ScoreHook | None = None
    averaged_weights: frozenset[str] = frozenset()
    """The names of the weights that follow another policy's, and so must not be rounded.

    :meta private:
    """

    def __init_subclass__(cls, **options: Any) -> None:
        """Make a subclass's `score` honour `set_score_hook`, as `forward` does a module's hooks."""
        super().__init_subclass__(**options)
        if cls.score is not Policy.score and not hasattr(cls.score, "is_hooked"):
            cls.score = _with_score_hook(cls.score)  # type: ignore[method-assign]

    def set_score_hook(self, hook: ScoreHook) -> None:
        """Run every call of `score` inside `hook`. A sharding engine gathers the weights there.

        :meta private:
        """
        self._score_hook = hook

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return next(self.parameters()).device

    @property
    def context_length(self) -> int | None:
        """The most tokens in one sequence, or None if there is no limit."""
        return None

    @property
    def activation_bytes(self) -> ActivationBytes:
        """About what a training pass holds for each token.

        :meta private:
        """
        features = sum(sum(weight.shape) for weight in self.parameters() if weight.ndim > 1)
        return ActivationBytes(int(BYTES_PER_FEATURE * features), 0, 0)

    def prepare(self, batch: Batch, seed: int) -> Batch:
        """Fix, as columns, whatever is random in scoring, such as a diffusion model's masks.

        The current, old and reference policy then all score the batch alike.
        """
        return batch

    @abstractmethod
    def score(self, batch: Batch, want: Sequence[Quantity] = ("logprobs",)) -> Scores:
        """Score the tokens under the batch's loss mask, as its columns say they were sampled.

        Those are `temperature`, and for a causal model `min_p`, `top_k` and `top_p`.
        """

    @abstractmethod
    def split(self, batch: Batch, max_tokens: int) -> list[list[int]]:
        """Divide the rows into parts that each cost at most `max_tokens` to score.

        Rows that share a value in the optional `unit_ids` column stay together. A row or unit
        that exceeds the budget alone gets a part to itself.
        """

    @abstractmethod
    def frozen_copy(self) -> "Policy":
        """Return a policy that will always score as this one does now."""

    @abstractmethod
    def save_pretrained(self, folder: str | Path) -> None:
        """Write the weights for `from_pretrained`."""

    def set_token_budget(
        self, tokens: int, room: float = math.inf, most: Callable[[int], int] | None = None
    ) -> None:
        """Say how many tokens a pass should have, and how many bytes its activations may take.

        Ranks in lockstep must all run a layer equally often, however long their own passes are.
        They pass `most`, which returns the largest of the numbers that they call it with.

        :meta private:
        """
        self._token_budget, self._room, self._most_on_any_rank = tokens, room, most

    def score_in_parts(
        self, batch: Batch, max_tokens: int, want: Sequence[Quantity] = ("logprobs",)
    ) -> Scores:
        """Score a batch of any size without gradients, within a token budget."""
        return self.score_parts(batch, self.split(batch, max_tokens), want)

    @torch.no_grad()
    def score_parts(
        self, batch: Batch, parts: Sequence[list[int]], want: Sequence[Quantity] = ("logprobs",)
    ) -> Scores:
        """Score the rows of each part in one pass, without gradients. Other rows get 0.

        :meta private:
        """
        shape, device = batch.shape, batch.device
        whole: dict[Quantity, Tensor] = {}
        for rows in parts:
            for name, part in self.score(batch.select(rows), want).quantities.items():
                if name not in whole:
                    whole[name] = part.new_zeros(shape + part.shape[2:], device=device)
                whole[name][rows, : part.shape[1]] = part.to(device)
        return Scores({name: whole.get(name, torch.zeros(shape, device=device)) for name in want})
