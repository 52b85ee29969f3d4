"""KTO: Kahneman-Tversky Optimization (arXiv 2402.01306)."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from thinkrl.algorithms.aggregation import weighted_sum
from thinkrl.algorithms.config import AlgorithmConfig
from thinkrl.algorithms.offline import OfflineAlgorithm, sum_over_answers, wins
from thinkrl.data.batch import Batch
from thinkrl.data.records import Trace


class KTOConfig(AlgorithmConfig):
    """The paper's settings."""

    learning_rate: NonNegativeFloat = 5e-6
    beta: PositiveFloat = 0.1
    """How close the policy is held to the reference."""
    desirable_weight: NonNegativeFloat = 1.0
    """The weight of desirable completions. Raise it if they are the rarer kind."""
    undesirable_weight: NonNegativeFloat = 1.0
    """The weight of undesirable completions."""

    @property
    def needs_reference(self) -> bool:
        return True


class KTO(OfflineAlgorithm[KTOConfig]):
    """Learns from single completions that are marked good or bad, with no pairs.

    With r the log-ratio of a completion to the reference, and z an estimate of the KL,

        loss = w_D (1 - sigmoid(beta (r - z)))   for a desirable one, whose reward is above 0,
        loss = w_U (1 - sigmoid(beta (z - r)))   for any other.

    z is the mean r of prompts followed by other prompts' completions, at least 0. It is taken over
    the whole update, so it does not depend on the micro-batches.
    """

    config_class = KTOConfig
    data_kind = "labelled"

    def annotate(self, batch: Batch) -> Batch:
        """Add `ref_sums` and `reference_point`, each `[B]`."""
        batch.require("rewards")
        is_usable = batch["loss_mask"].any(1) & batch["rewards"].isfinite()
        batch = batch.select(is_usable.nonzero()[:, 0])
        log_ratios = self.mismatched_log_ratios(batch)
        # z is 0 if the update has only one prompt.
        point = (log_ratios.sum() / max(1, len(log_ratios))).clamp(min=0)
        return batch.with_columns(
            ref_sums=self.reference_sums(batch), reference_point=point.expand(batch.num_rows)
        )

    def mismatched_log_ratios(self, batch: Batch) -> Tensor:
        """Return r for each prompt, followed by the next completion of another prompt."""
        starts, limit = _completion_starts(batch), self.policy.context_length
        sequences, masks = batch.sequences(), batch["loss_mask"].tolist()
        prompts = [tuple(row[:start]) for row, start in zip(sequences, starts, strict=True)]
        traces, images = [], batch.images
        for row, prompt in enumerate(prompts):
            others = ((row + offset) % len(prompts) for offset in range(1, len(prompts)))
            other = next(
                (o for o in others if (prompts[o], images[o]) != (prompt, images[row])), None
            )
            if other is not None:
                completion = slice(starts[other], len(sequences[other]))
                token_ids = (*prompt, *sequences[other][completion])
                mask = (False,) * len(prompt) + tuple(masks[other][completion])
                traces.append(Trace(token_ids[:limit], mask[:limit], images=images[row]))
        mismatched = Batch.from_traces(traces).to(self.policy.device)
        mismatched = self.policy.prepare(mismatched, self.num_updates)
        log_ratios = self.logprobs(mismatched) - self.reference_logprobs(mismatched)
        return sum_over_answers(log_ratios, mismatched)

    def weigh(self, batch: Batch) -> Batch:
        """Add the `row_weights` `[B]` of a mean over rows."""
        ones = torch.ones_like(batch["ref_sums"])
        return batch.with_columns(row_weights=ones / len(ones))

    def loss(self, part: Batch) -> dict[str, Tensor]:
        config, is_desirable = self.config, part["rewards"] > 0
        log_ratios = sum_over_answers(self.policy.score(part).logprobs, part) - part["ref_sums"]
        gains = config.beta * (log_ratios - part["reference_point"])
        regret = torch.where(is_desirable, -gains, gains).sigmoid()
        weighted = config.desirable_weight * regret, config.undesirable_weight * regret
        per_row = {
            "loss": torch.where(is_desirable, *weighted),
            "accuracy": wins(config.beta * torch.where(is_desirable, log_ratios, -log_ratios)),
            "reference_point": part["reference_point"],
        }
        return {name: weighted_sum(values, part["row_weights"]) for name, values in per_row.items()}


def _completion_starts(batch: Batch) -> list[int]:
    """Images must stay with their prompt, so with any, only the last turn is the completion."""
    if batch.num_rows == 0:
        return []
    mask = batch["loss_mask"]
    turns_so_far = (mask & ~mask.roll(1, dims=1)).cumsum(1)
    starts: list[int] = (turns_so_far if any(batch.images) else mask.int()).argmax(1).tolist()
    return starts
