"""The losses of masked SFT: which tokens are masked, their weights, and the rank head's loss.

That head learns the order of syntax depths, so that decoding needs no parser.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from thinkrl.data.batch import Batch
from thinkrl.models.diffusion.config import Language, MaskingConfig
from thinkrl.models.diffusion.estimators import Flags, Pass, canvases, with_passes
from thinkrl.models.diffusion.syntax import NOT_CODE, SourceText
from thinkrl.utils.errors import InputError

_MIN_TIME = 0.001
_STRICTLY = 1e-6


def mask_completions(
    batch: Batch, settings: MaskingConfig, end_tokens: list[int], context_length: int | None
) -> Batch:
    """Set up the masked loss of one update: the sum of `loss_weights` times -logprobs.

    With t the share that is masked, LLaDA's loss is the mean over rows of the masked tokens' summed
    cross-entropy / (t * the completion's length). Dream's is the mean over all masked tokens of
    their cross-entropy times a weight. Either way the completion goes on with a tail of EOS.

    It takes prepared rows, each with a token to train on, and `depths` if the order needs them. It
    returns them with their tails, new `masks` and `mask_weights`, and `loss_weights` `[B, T]`.
    """
    lengths = batch["attention_mask"].sum(1).tolist()
    if "commit_steps" not in batch and batch.num_rows:
        batch = _with_tails(batch, settings.answer_length, end_tokens, context_length)
    trained, rows, counts = batch["loss_mask"].cpu().numpy(), [], []
    depths = batch["depths"].cpu().numpy() if settings.order == "deepest_first" else None
    for row, (steps, rng) in enumerate(canvases(batch)):
        shares = trained[row, : len(steps)] * 1.0
        if settings.tail_as_one:
            shares[lengths[row] :] /= max(1, len(steps) - lengths[row])
        own_depths = None if depths is None else depths[row, : len(steps)]
        passes = []
        for time in _times(settings, rng):
            masked = _choose(steps > 0, time, own_depths, settings, rng)
            passes.append(Pass(masked, masked * shares * _weights(masked, time, settings)))
        rows.append(passes)
        is_elbo = settings.weighting == "elbo"
        counts.append(sum(shares.sum() if is_elbo else shares[p.masked].sum() for p in passes))
    divisors = torch.tensor(counts, dtype=torch.float64, device=batch["input_ids"].device)[:, None]
    divisors = divisors * len(rows) if settings.weighting == "elbo" else divisors.sum().clamp(1e-9)
    return with_passes(batch, rows).with_columns(loss_weights=batch["loss_mask"] / divisors)


def _with_tails(
    batch: Batch, length: int | None, end_tokens: list[int], context_length: int | None
) -> Batch:
    """A sampler's canvas is longer than most completions, so the model must learn to fill it."""
    if not end_tokens:
        raise InputError("The model's config has no eos_token_id to end a completion with. Set it.")
    input_ids, ends = batch["input_ids"], batch["attention_mask"].sum(1, keepdim=True)
    lengths = batch["loss_mask"].sum(1, keepdim=True)
    # A row that was cut off has not ended.
    has_ended = torch.isin(input_ids.gather(1, ends - 1), input_ids.new_tensor(end_tokens))
    new_ends = ends + ((length or lengths.max()) - lengths).clamp(min=0) * has_ended
    if context_length is not None:
        new_ends = new_ends.clamp(max=context_length)
    width = max(input_ids.shape[1], int(new_ends.max()))
    positions = torch.arange(width, device=input_ids.device)
    tail = (ends <= positions) & (positions < new_ends)

    def widened(name: str, column: Tensor) -> Tensor:
        padding = (0, 0) * (column.ndim - 2) + (0, width - column.shape[1])
        return nn.functional.pad(column, padding, value=NOT_CODE if name == "depths" else 0)

    batch = batch.with_columns(**{n: widened(n, c) for n, c in batch.items() if c.ndim > 1})
    return batch.with_columns(
        input_ids=batch["input_ids"].masked_fill(tail, end_tokens[0]),
        attention_mask=batch["attention_mask"] | tail,
        loss_mask=batch["loss_mask"] | tail,
    )


def code_depths(
    batch: Batch, tokenizer: PreTrainedTokenizerBase, language: Language, end_tokens: list[int]
) -> Tensor:
    """Return `[B, T]`: the depth of each trained token in the syntax tree of its code."""
    input_ids = batch["input_ids"].cpu().numpy()
    is_text = batch["loss_mask"].cpu().numpy() & ~np.isin(input_ids, end_tokens)
    depths = np.full_like(input_ids, NOT_CODE)
    for row, flags in enumerate(is_text):
        # Each of the assistant's turns is a text of its own.
        edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2):
            text = SourceText(tokenizer, input_ids[row, start:end].tolist(), language)
            depths[row, start:end] = text.depths()
    return torch.from_numpy(depths).to(batch["input_ids"].device)


def _times(settings: MaskingConfig, rng: np.random.Generator) -> NDArray[np.float64]:
    if settings.ratios is None:
        return rng.uniform(_MIN_TIME, 1, settings.copies)
    return np.resize(rng.permutation(settings.ratios), settings.copies)


def _choose(
    canvas: Flags,
    time: float,
    depths: NDArray[np.int64] | None,
    settings: MaskingConfig,
    rng: np.random.Generator,
) -> Flags:
    """Mask each token by chance, or else exactly that share of the code and of the rest."""
    keys = rng.random(len(canvas))
    if depths is None and settings.ratios is None:
        return canvas & (keys < time)
    groups, masked = [canvas], np.zeros_like(canvas)
    if depths is not None:
        groups, keys = [canvas & (depths != NOT_CODE), canvas & (depths == NOT_CODE)], keys - depths
    for positions in map(np.flatnonzero, groups):
        # In floating point, 0.7 * 90 is just under 63.
        count = int(time * len(positions) + 1e-9)
        masked[positions[keys[positions].argsort()[:count]]] = True
    return masked


def _weights(masked: Flags, time: float, settings: MaskingConfig) -> Any:
    """Return the weight of a masked token: one for the row, or one for each position."""
    if settings.weighting != "cart":
        return {"linear": 1 - time, "uniform": 1.0}.get(settings.weighting, 1 / time)
    rate, distances = settings.cart_rate, np.abs(np.arange(1 - len(masked), len(masked)))
    return np.convolve(~masked, 0.5 * rate * (1 - rate) ** (distances - 1.0), mode="valid")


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

    `ranks` is v, `[B, T, passes]`, and `part` has `depths` and the columns of `with_rank_columns`.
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
