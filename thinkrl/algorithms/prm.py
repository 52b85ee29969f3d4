"""A process reward model (Lightman et al., arXiv 2305.20050; Math-Shepherd, arXiv 2312.08935)."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from thinkrl.algorithms.aggregation import loss_weights, weighted_sum
from thinkrl.algorithms.base import Algorithm
from thinkrl.algorithms.config import AlgorithmConfig
from thinkrl.data.batch import Batch
from thinkrl.models.policies.scalar import ScalarPolicy


class PRMConfig(AlgorithmConfig):
    """The settings of `PRM`."""

    learning_rate: NonNegativeFloat = 1e-5
    labels: Literal["soft", "hard"] = "soft"
    """Learn each label as it is, or as 1 wherever it is above 0."""
    zero_is_right: bool = False
    """For PRM800K's ratings of -1, 0 and 1: count the neutral 0 as a right step."""


class PRM(Algorithm[PRMConfig]):
    """Trains a scorer of steps, to guide a search or to give step rewards.

    With p the sigmoid of the model's one output at a step's last token, and y the step's label,

        loss = the mean of -y log p - (1 - y) log(1 - p) over the labelled steps of the update.

    A batch has its `loss_mask` on those tokens, and their labels in `step_rewards` `[B, T]`.
    """

    config_class = PRMConfig
    data_kind = "steps"
    policy_class = ScalarPolicy

    def annotate(self, batch: Batch) -> Batch:
        """Add `targets` `[B, T]`, from 0 to 1. A label that is not finite counts as unknown."""
        batch.require("step_rewards")
        labels = batch["step_rewards"].float()
        is_known = batch["loss_mask"] & labels.isfinite()
        if self.config.zero_is_right:
            labels = labels.masked_fill(labels == 0, 1)
        targets = labels.clamp(0, 1) if self.config.labels == "soft" else (labels > 0).float()
        return batch.with_columns(loss_mask=is_known, targets=targets.masked_fill(~is_known, 0))

    def weigh(self, batch: Batch) -> Batch:
        """End each row at its last label, and add the `loss_weights` of a mean over steps."""
        is_needed = batch["loss_mask"].flip(1).cumsum(1).flip(1) > 0
        batch = batch.with_columns(attention_mask=is_needed)
        batch = batch.select(is_needed.any(1).nonzero()[:, 0])
        return batch.with_columns(loss_weights=loss_weights(batch["loss_mask"], "token_mean"))

    def loss(self, part: Batch) -> dict[str, Tensor]:
        logits = self.policy.score(part, ("rewards",)).rewards
        return _terms(logits, part["targets"], part["loss_weights"])

    @torch.no_grad()
    def evaluate(self, batch: Mapping[str, Any]) -> dict[str, float]:
        """Return the loss, and each accuracy that the rows allow beside its baseline.

        Accuracies by solution need `step_ids` and `step_ends`, which rendered rows have.
        """
        batch = self.prepare(batch)
        is_known, targets = batch["loss_mask"], batch["targets"]
        # Unlabelled steps are scored too: where the labels stop gives the first error away.
        every_step = batch.with_columns(loss_mask=batch.get("step_ends", is_known))
        logits = self.score(self.policy, every_step, ("rewards",)).rewards
        weights = loss_weights(is_known, "token_mean")
        metrics = {name: float(term) for name, term in _terms(logits, targets, weights).items()}
        share_right = float(weighted_sum(_is_right(targets).float(), weights))
        metrics["majority_accuracy"] = max(share_right, 1 - share_right)
        if "step_ends" in batch:
            metrics |= _find_first_errors(batch, logits) | _pick_best_of_n(batch, logits)
        return metrics


def _is_right(targets: Tensor) -> Tensor:
    return targets >= 0.5


def _terms(logits: Tensor, targets: Tensor, weights: Tensor) -> dict[str, Tensor]:
    losses = binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")
    hits = (logits >= 0) == _is_right(targets)
    return {"loss": weighted_sum(losses, weights), "accuracy": weighted_sum(hits.float(), weights)}


def _first(flags: Tensor) -> int | None:
    return int(flags.nonzero()[0]) if flags.any() else None


def _find_first_errors(batch: Batch, logits: Tensor) -> dict[str, float]:
    """A row counts if every step is labelled up to its first error, or to its end."""
    truths, hits = [], []
    for row, ends in enumerate(batch["step_ends"]):
        is_known = batch["loss_mask"][row, ends]
        # An unknown step has the target 0, so it is found too if it comes first.
        truth = _first(~_is_right(batch["targets"][row, ends]))
        if truth is None or is_known[truth]:
            truths.append(truth)
            hits.append(_first(logits[row, ends] < 0) == truth)
    if not truths:
        return {}
    return {
        "first_error_accuracy": fmean(hits),
        "first_error_majority_accuracy": max(Counter(truths).values()) / len(truths),
    }


def _pick_best_of_n(batch: Batch, logits: Tensor) -> dict[str, float]:
    """Solutions rank by their lowest step. One is right if no step has the target 0."""
    by_prompt: dict[tuple[int, ...], list[tuple[float, bool]]] = defaultdict(list)
    for row, ends in enumerate(batch["step_ends"]):
        is_known = batch["loss_mask"][row, ends]
        is_wrong = bool((is_known & (batch["targets"][row, ends] == 0)).any())
        if is_wrong or is_known[-1:].any():
            prompt = batch["input_ids"][row, : _first(batch["step_ids"][row] > 0)]
            by_prompt[tuple(prompt.tolist())].append((float(logits[row, ends].min()), not is_wrong))
    groups = [group for group in by_prompt.values() if len(group) > 1]
    if not groups:
        return {}
    # A tie counts as a random pick among the best, so that the order of the rows cannot help.
    picks = [[right for score, right in group if score == max(group)[0]] for group in groups]
    return {
        "best_of_n_accuracy": fmean(map(fmean, picks)),
        "random_pick_accuracy": fmean(fmean(right for _, right in group) for group in groups),
    }
