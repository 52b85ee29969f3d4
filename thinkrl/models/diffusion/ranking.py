"""Teaching a linear head the order of depths, so that decoding needs no parser."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from thinkrl.data.batch import Batch
from thinkrl.models.diffusion.config import MaskingConfig
from thinkrl.models.diffusion.syntax import NOT_CODE
from thinkrl.utils.errors import InputError

if TYPE_CHECKING:
    from thinkrl.models.diffusion.policy import DiffusionPolicy

_DEFAULT_MARGIN = 1e-4
_STRICTLY = 1e-6


def set_up_rank_head(policy: "DiffusionPolicy", settings: MaskingConfig) -> None:
    """Add any missing head, set its margin, and freeze the rest if it is trained alone."""
    model = policy.transformer
    margin = settings.rank_margin or model.config.rank_margin or _DEFAULT_MARGIN
    if policy.is_adapted and margin != model.config.rank_margin:
        raise InputError(
            "algorithm.masking.rank_head: an adapter cannot store a new head or margin. Train the "
            "head alone without peft first, and start from that model."
        )
    model.add_rank_head(margin)
    if settings.rank_head == "alone":
        for weight in set(model.parameters()) - set(model.rank_head.parameters()):
            weight.requires_grad_(False)


def with_rank_columns(batch: Batch, margin: float) -> Batch:
    """Add, each `[B]`: the update's `num_pairs` of masked code, `num_unequal`, `rank_margin`."""
    num_pairs = num_unequal = 0
    for row, _, flags in _masked_code(batch):
        tally = batch["depths"][row][flags].bincount()
        num_pairs += int(tally.sum() * (tally.sum() - 1))
        num_unequal += int(tally.sum() ** 2 - tally.square().sum())
    ones = torch.ones_like(batch["noise_seeds"])
    return batch.with_columns(
        num_pairs=ones * num_pairs,
        num_unequal=ones * num_unequal,
        rank_margin=ones.double() * margin,
    )


def rank_terms(ranks: Tensor, part: Batch) -> dict[str, Tensor]:
    """Return `rank_loss`, and `rank_accuracy`: the share of unequal pairs in the right order.

    The loss is a mean over the pairs of masked code tokens. With v the head's values, d the depths
    and e the margin, it is max(0, e - sign(d_i - d_j) (v_i - v_j)) where the depths differ, and
    max(0, |v_i - v_j| - e) where they do not.

    Args:
        ranks: v, `[B, T, passes]`.
        part: Rows with `depths`, after `with_rank_columns`.
    """
    margin = float(part["rank_margin"][0])
    loss, num_right = ranks.sum() * 0, ranks.new_zeros(())
    for row, index, flags in _masked_code(part):
        values, depths = ranks[row, :, index][flags], part["depths"][row][flags]
        gaps, signs = values[:, None] - values, (depths[:, None] - depths).sign()
        excess = torch.where(signs == 0, gaps.abs() - margin, margin + _STRICTLY - signs * gaps)
        loss, num_right = loss + excess.relu().sum(), num_right + (signs * gaps > 0).sum()
    return {
        "rank_loss": loss / part["num_pairs"][0].clamp(min=1),
        "rank_accuracy": num_right / part["num_unequal"][0].clamp(min=1),
    }


def _masked_code(batch: Batch) -> list[tuple[int, int, Tensor]]:
    """List each row and pass that scores some code, with the flags `[T]` of those tokens."""
    flags = (batch["mask_weights"] != 0) & (batch["depths"] != NOT_CODE)[..., None]
    return [(row, index, flags[row, :, index]) for row, index in flags.any(1).nonzero().tolist()]
