"""Testing, on the user's own model and rows, the equalities that training rests on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from thinkrl.algorithms.base import Algorithm
from thinkrl.data.batch import Batch
from thinkrl.diagnostics.checking.result import Item
from thinkrl.engine.base import norm_of
from thinkrl.models.policies.base import Quantity
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.sampling.probe import explained_gap
from thinkrl.utils.memory import OutOfMemoryError, explaining_memory

# The size of the difference, as a share of the gradient's, that rounding explains. Without its
# loss scale, float16's gradient says nothing.
_GRADIENT_LIMITS = {torch.float32: 0.01, torch.bfloat16: 0.5}
_GRADIENT_ROWS = 2
# About the size of the logits whose rounding the limits on log-probs allow for.
_LOGIT_SIZE = 10


class SelfTests:
    """Compares ways of scoring the same rows, which must agree before the first update.

    Args:
        algorithm: With its starting weights.
        rows: A few real sequences.
        precision: What the model computes in.
    """

    def __init__(self, algorithm: Algorithm[Any], rows: Batch, precision: torch.dtype) -> None:
        policy = algorithm.policy
        self._algorithm = algorithm
        self._rows = policy.prepare(rows.to(policy.device), seed=0)
        self._precision = precision
        is_language = algorithm.policy_class.head_kind == "language"
        self._quantity: Quantity = "logprobs" if is_language else "rewards"
        self._scores = self._score()
        self._limit = explained_gap([precision], is_quantized=False)
        if not is_language:
            # A head's scores have no natural unit, and their rounding grows with their size.
            size = float(self._scores[self._rows["loss_mask"]].abs().mean())
            self._limit *= max(1.0, size / _LOGIT_SIZE)

    def sampler(self) -> Item:
        """Compare the log-probs that the sampler reported with the trainer's."""
        if self._algorithm.data_kind != "prompts":
            return Item("sampler", "skipped", "This algorithm samples nothing.")
        if "sampler_logprobs" not in self._rows:
            return Item("sampler", "skipped", "This model's sampler gives no log-probs to compare.")
        return self._compare(
            "sampler",
            "The sampler's and the trainer's log-probs",
            self._rows["sampler_logprobs"],
            "So the answers are not those of the model that is trained. Try model.fast_path=false, "
            "then model.dtype=float32.",
        )

    def fast_path(self) -> Item:
        """Compare the fast path with the model's own forward pass: scores, then gradients."""
        policy = self._algorithm.policy
        if not isinstance(policy, TransformerPolicy):
            return Item("fast path", "skipped", "This policy has only one path.")
        if not policy.is_fast_for(self._rows["input_ids"].shape[1]):
            reason = policy.obstacle or "its rotary frequencies change in rows this long"
            return Item("fast path", "skipped", f"The plain path is taken, because {reason}.")
        fix = "Set model.fast_path=false."
        try:
            with explaining_memory("updating the weights"):
                with self._plain_path(policy):
                    plain = self._score()
                item = self._compare("fast path", "The two paths' scores", plain, fix)
                limit = _GRADIENT_LIMITS.get(self._precision)
                if item.status == "fault" or limit is None or self._algorithm.engine.in_lockstep:
                    return item
                gap = self._gradient_gap(policy)
        except OutOfMemoryError:
            return Item("fast path", "skipped", "The plain path does not fit in memory.")
        text = (
            f"{item.text}\nTheir gradients differ by {gap:.1e} of their size; up to {limit:g} is "
        )
        if gap <= limit:
            return Item("fast path", "ok", f"{text}rounding.")
        return Item("fast path", "fault", f"{text}rounding.\n{fix}")

    def kl(self) -> Item:
        """Compare the policy with its reference, or without one, with its own second pass."""
        fix = "Something in the model is random, or changes as it runs. Turn it off in its config."
        if not self._algorithm.config.needs_reference:
            subject = "No reference is kept. Two passes of the policy"
            return self._compare("KL at start", subject, self._score(), fix)
        reference = self._algorithm.reference_logprobs(self._rows)
        return self._compare(
            "KL at start", "The policy's and the reference's log-probs", reference, fix
        )

    def movement(self) -> float:
        """Return how far the scores have moved since the start, per trained token."""
        return self._gap(self._score())

    def _score(self) -> Tensor:
        scores = self._algorithm.score(self._algorithm.policy, self._rows, (self._quantity,))
        return scores.quantities[self._quantity]

    def _gap(self, other: Tensor) -> float:
        return float((other - self._scores)[self._rows["loss_mask"]].abs().mean())

    def _compare(self, name: str, subject: str, other: Tensor, fix: str) -> Item:
        if not self._scores.isfinite().all():
            advice = "Its weights may be damaged. If it overflows, set model.dtype=float32."
            return Item(name, "fault", f"The model's scores are not finite. {advice}")
        gap = self._gap(other)
        text = f"{subject} differ by {gap:.1e} per token; up to {self._limit:.2g} is rounding."
        if gap <= self._limit:
            return Item(name, "ok", text)
        return Item(name, "fault", f"{text}\n{fix}")

    def _gradient_gap(self, policy: TransformerPolicy) -> float:
        rows = self._rows.select(range(min(_GRADIENT_ROWS, self._rows.num_rows)))
        weights = [weight for weight in policy.parameters() if weight.requires_grad]

        @torch.enable_grad()
        def gradients() -> list[Tensor]:
            total = policy.score(rows, (self._quantity,)).quantities[self._quantity].sum()
            return list(torch.autograd.grad(total, weights, materialize_grads=True))

        fast = gradients()
        with self._plain_path(policy):
            plain = gradients()
        for index, expected in enumerate(plain):
            fast[index] = fast[index] - expected
        return float(norm_of(fast) / norm_of(plain).clamp(min=1e-30))

    @contextmanager
    def _plain_path(self, policy: TransformerPolicy) -> Iterator[None]:
        """It shares nothing, so each row gets a pass to itself."""
        algorithm, budget = self._algorithm, self._algorithm.max_tokens_per_microbatch
        policy.fast_path, policy.obstacle = False, "it is being compared with the fast one"
        algorithm.max_tokens_per_microbatch = 1
        try:
            yield
        finally:
            policy.fast_path, policy.obstacle = True, None
            algorithm.max_tokens_per_microbatch = budget
