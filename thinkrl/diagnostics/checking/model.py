"""Testing, on the user's own model and rows, the equalities that training rests on."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from thinkrl.algorithms.base import Algorithm
from thinkrl.data.batch import Batch
from thinkrl.diagnostics.checking.result import Item, verdict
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
# A ratio of e on every token, where PPO's clip allows 1.2.
_MAX_MOVEMENT = 1.0
_LEAST_TEACHER_KL = 1e-4


class SelfTests:
    """Compares ways of scoring the same rows, which must agree, and then tries an update.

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
            "So the completions are not those of the model that is trained. Try "
            "model.fast_path=false, then model.dtype=float32.",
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
        text = f"Their gradients differ by {gap:.1e} of their size; up to {limit:g} is rounding."
        return verdict("fast path", f"{item.text}\n{text}", gap <= limit, "fault", fix)

    def kl(self) -> Item:
        """Compare the policy with its reference, or without one, with its own second pass."""
        fix = "Something in the model is random, or changes as it runs. Turn it off in its config."
        if not (algorithm := self._algorithm).config.needs_reference:
            subject = "No reference is kept. Two passes of the policy"
            return self._compare("KL at start", subject, self._score(), fix)
        subject = "The policy's and the reference's log-probs"
        return self._compare("KL at start", subject, algorithm.reference_logprobs(self._rows), fix)

    def teacher(self, batch: Batch) -> Item:
        """Measure how far the student starts from its teacher."""
        if "has_teacher" in batch:
            batch = batch.select(batch["has_teacher"].nonzero()[:, 0])
        if not batch.num_rows:
            text = "No completion here has a teacher, as no other one of its group is correct."
            return Item("teacher", "warning", f"{text}\nRaise rollout.samples_per_prompt.")
        kl = float(self._algorithm.teacher_kl_by_row(batch).sum()) / int(batch["loss_mask"].sum())
        text = f"The KL from the student to the teacher starts at {kl:.3g} per token."
        if not math.isfinite(kl):
            return Item("teacher", "fault", f"{text}\nIf it overflows, set teacher.dtype=float32.")
        advice = "They agree already, so there is nothing to learn. Name another teacher."
        return verdict("teacher", text, abs(kl) > _LEAST_TEACHER_KL, "warning", advice)

    def update(self, batch: Batch, *, is_online: bool) -> tuple[Item, float]:
        """Update at the peak learning rate: from a few rows, and then from all of them.

        Returns:
            The verdict, and the seconds that all the rows took.
        """
        algorithm, settings = self._algorithm, self._algorithm.config
        if is_online:
            # Flat groups are skipped, so a weak model's first step is cheaper than its later ones.
            rewards, none = batch["episode_ids"] % 2 + 1.0, torch.zeros_like(batch["truncated"])
            batch = batch.with_columns(rewards=rewards, truncated=none)
        algorithm.num_updates = settings.num_frozen_steps * settings.updates_per_step
        with explaining_memory("updating the weights"):
            # This makes the optimiser's state, which every later update has in memory beside it.
            first = algorithm.training_step(batch.select((batch["group_ids"] < 2).nonzero()[:, 0]))
            movement, started = self._gap(self._score()), time.perf_counter()
            metrics = algorithm.learn(batch)
            seconds = time.perf_counter() - started
        is_unstable = metrics["skipped_updates"] or (is_online and not movement <= _MAX_MOVEMENT)
        return _update_verdict(first, movement, bool(is_unstable), settings.learning_rate), seconds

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
        return verdict(name, text, gap <= self._limit, "fault", fix)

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
        algorithm.max_tokens_per_microbatch = 1
        try:
            with policy.plain_path():
                yield
        finally:
            algorithm.max_tokens_per_microbatch = budget


def _update_verdict(first: dict[str, float], movement: float, is_unstable: bool, lr: float) -> Item:
    if first["skipped_updates"]:
        text = "The loss or the gradient is not finite, so updates would be skipped."
        return Item("update", "fault", f"{text} Try model.dtype=float32.")
    text = (
        f"The gradient's norm is {first['grad_norm']:.3g}, and one update moves the scores by "
        f"{movement:.2g} per token."
    )
    rate = f"algorithm.learning_rate, which is {lr:g}."
    if is_unstable:
        return Item("update", "warning", f"{text}\nThat is likely to diverge. Lower {rate}")
    if not first["grad_norm"]:
        text += "\nThese rows give no gradient, so nothing shows that the model can learn."
        return Item("update", "warning", text)
    return verdict("update", text, bool(movement), "fault", f"Raise {rate}")
