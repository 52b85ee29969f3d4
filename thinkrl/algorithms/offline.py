"""What the algorithms that learn from given completions share."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from thinkrl.algorithms.aggregation import weighted_sum
from thinkrl.algorithms.base import Algorithm, ConfigT, DataKind
from thinkrl.algorithms.episodes import Episodes
from thinkrl.data.batch import Batch
from thinkrl.utils.errors import InputError
from thinkrl.utils.seeding import derive_seed

# Before any update, a margin against the reference is rounding alone, and its sign means nothing.
_ROUNDING = 1e-4


class OfflineAlgorithm(Algorithm[ConfigT]):
    """An algorithm whose rows come round again, so that the reference scores each only once."""

    def setup(self) -> None:
        self._reference_sums: dict[int, float] = {}

    def reference_sums(self, batch: Batch) -> Tensor:
        """Return the reference's log-prob of each completion, `[B]`."""
        if "ref_logprobs" in batch:
            return sum_over_answers(batch["ref_logprobs"], batch)
        # Samples do not come again, and a score holds only for one reference and one draw of noise.
        if (
            "noise_seeds" in batch
            or self.data_kind == "prompts"
            or self.config.reference_sync_every
        ):
            return sum_over_answers(self.reference_logprobs(batch), batch)
        digests = [[image.digest for image in images] for images in batch.images]
        trained = [row.nonzero()[:, 0].tolist() for row in batch["loss_mask"].cpu()]
        identities = zip(batch.sequences(), trained, digests, strict=True)
        keys = [derive_seed(json.dumps(identity, default=str)) for identity in identities]
        new = {key: row for row, key in enumerate(keys) if key not in self._reference_sums}
        if new:
            rows = batch.select(list(new.values()))
            sums = sum_over_answers(self.reference_logprobs(rows), rows)
            self._reference_sums.update(zip(new, sums.tolist(), strict=True))
        known = [self._reference_sums[key] for key in keys]
        return torch.tensor(known, dtype=torch.float64, device=self.policy.device)

    def state_dict(self) -> dict[str, Any]:
        """Also save the reference's scores, whose rounding depends on the batch they came in."""
        return {
            **super().state_dict(),
            "reference_keys": torch.tensor(list(self._reference_sums), dtype=torch.long),
            "reference_sums": torch.tensor([*self._reference_sums.values()], dtype=torch.float64),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        keys, sums = (state[name].tolist() for name in ("reference_keys", "reference_sums"))
        self._reference_sums = dict(zip(keys, sums, strict=True))


class PairAlgorithm(OfflineAlgorithm[ConfigT]):
    """Learns from pairs of a chosen and a rejected completion of one prompt.

    In a batch with `rewards` and `group_ids`, each group's best and worst rows form a pair, unless
    they tie. Otherwise the first half of the rows are chosen, and the second half rejected.

    After `annotate`, rows alternate between chosen and rejected, and a split keeps each pair
    together, so its prompt is computed once. With a reference, `ref_sums` `[B]` is added: its
    log-prob of each completion. A subclass writes `loss`, and ends it with `pair_terms`.
    """

    data_kind: ClassVar[DataKind] = "pairs"

    def annotate(self, batch: Batch) -> Batch:
        """Arrange the rows in pairs. A pair with an empty completion is left out."""
        if Episodes(batch).have_several_rows:
            raise InputError(
                "A pair takes two sequences, but an episode here has several, as its turns do not "
                "extend each other. Use a policy gradient, such as grpo."
            )
        is_usable = batch["loss_mask"].any(1)
        pairs = []
        if "rewards" in batch and "group_ids" in batch:
            rewards, group_ids = batch["rewards"], batch["group_ids"]
            is_usable &= rewards.isfinite()
            for group_id in group_ids[is_usable].unique():
                rows = (is_usable & (group_ids == group_id)).nonzero()[:, 0]
                best, worst = rows[rewards[rows].argmax()], rows[rewards[rows].argmin()]
                pairs += [(int(best), int(worst))] if rewards[best] > rewards[worst] else []
        elif batch.num_rows % 2:
            raise InputError("A batch of pairs has its chosen rows, then as many rejected ones.")
        else:
            half = batch.num_rows // 2
            pairs = [(i, half + i) for i in range(half) if is_usable[i] and is_usable[half + i]]
        batch = batch.select([row for pair in pairs for row in pair])
        unit_ids = torch.arange(batch.num_rows, device=self.policy.device) // 2
        batch = batch.with_columns(unit_ids=unit_ids)
        if self.config.needs_reference:
            batch = batch.with_columns(ref_sums=self.reference_sums(batch))
        return batch

    def weigh(self, batch: Batch) -> Batch:
        """Give each row its pair's weight in a mean over pairs, as `pair_weights` `[B]`."""
        ones = torch.ones(batch.num_rows, dtype=torch.float64, device=self.policy.device)
        return batch.with_columns(pair_weights=ones / (len(ones) / 2))

    def pair_terms(self, part: Batch, losses: Tensor, scores: Tensor) -> dict[str, Tensor]:
        """Return the mean loss and the usual metrics.

        Args:
            part: The rows.
            losses: `[B / 2]`, one per pair.
            scores: `[B]`, what the algorithm ranks completions by.
        """
        chosen, rejected = split_pairs(scores)
        per_pair = {
            "loss": losses,
            "accuracy": wins(chosen - rejected),
            "margin": chosen - rejected,
            "chosen_score": chosen,
            "rejected_score": rejected,
        }
        weights = part["pair_weights"][::2]
        return {name: weighted_sum(values, weights) for name, values in per_pair.items()}


def sum_over_answers(values: Tensor, batch: Batch) -> Tensor:
    """Return `[B]`: the sum of `[B, T]` values over each row's trained tokens, in float64."""
    return torch.where(batch["loss_mask"], values, 0).sum(1, dtype=torch.float64)


def wins(margins: Tensor) -> Tensor:
    """Return 1 for a positive margin, 0 for a negative one, and a half for a tie."""
    return (torch.where(margins.abs() > _ROUNDING, margins.sign(), 0) + 1) / 2


def split_pairs(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the chosen rows' entries of `[B, ...]` in a batch of pairs, and the rejected rows'."""
    return values[::2], values[1::2]
