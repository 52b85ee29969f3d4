"""Masking written answers for SFT, and weighing what is masked."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from thinkrl.data.batch import Batch
from thinkrl.models.diffusion.config import Language, MaskingConfig
from thinkrl.models.diffusion.estimators import Flags, Pass, canvases, with_passes
from thinkrl.models.diffusion.syntax import NOT_CODE, SourceText
from thinkrl.utils.errors import InputError

if TYPE_CHECKING:
    from thinkrl.models.diffusion.policy import DiffusionPolicy

_MIN_TIME = 0.001


def mask_answers(batch: Batch, settings: MaskingConfig, policy: "DiffusionPolicy") -> Batch:
    """Set up the masked loss of one update: the sum of `loss_weights` times -logprobs.

    With t the share that is masked, LLaDA's loss is the mean over rows of the masked tokens' summed
    cross-entropy / (t * the answer's length). Dream's is the mean over all masked tokens of their
    cross-entropy times a weight. Either way the answer goes on with a tail of EOS.

    Args:
        batch: Prepared rows, each with a token to train on.
        settings: What to mask.
        policy: The model.

    Returns:
        The rows with their tails, new `masks` and `mask_weights`, `loss_weights` `[B, T]`, and if
        the settings need them `depths` `[B, T]`.
    """
    if settings.needs_depths:
        batch = batch.with_columns(depths=_depths(batch, settings.language, policy))
    lengths = batch["attention_mask"].sum(1).tolist()
    if "commit_steps" not in batch and batch.num_rows:
        batch = _with_tails(batch, settings.answer_length, policy)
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


def _with_tails(batch: Batch, answer_length: int | None, policy: "DiffusionPolicy") -> Batch:
    """A sampler's canvas is longer than most answers, so the model must learn to fill it."""
    if not policy.end_tokens:
        raise InputError("The model's config has no eos_token_id to end an answer with. Set it.")
    input_ids, ends = batch["input_ids"], batch["attention_mask"].sum(1, keepdim=True)
    lengths = batch["loss_mask"].sum(1, keepdim=True)
    # A row that was cut off has not ended.
    has_ended = torch.isin(input_ids.gather(1, ends - 1), input_ids.new_tensor(policy.end_tokens))
    new_ends = ends + ((answer_length or lengths.max()) - lengths).clamp(min=0) * has_ended
    if policy.context_length is not None:
        new_ends = new_ends.clamp(max=policy.context_length)
    width = max(input_ids.shape[1], int(new_ends.max()))
    positions = torch.arange(width, device=input_ids.device)
    tail = (ends <= positions) & (positions < new_ends)

    def widened(name: str, column: Tensor) -> Tensor:
        padding = (0, 0) * (column.ndim - 2) + (0, width - column.shape[1])
        return nn.functional.pad(column, padding, value=NOT_CODE if name == "depths" else 0)

    batch = batch.with_columns(**{n: widened(n, c) for n, c in batch.items() if c.ndim > 1})
    return batch.with_columns(
        input_ids=batch["input_ids"].masked_fill(tail, policy.end_tokens[0]),
        attention_mask=batch["attention_mask"] | tail,
        loss_mask=batch["loss_mask"] | tail,
    )


def _depths(batch: Batch, language: Language, policy: "DiffusionPolicy") -> Tensor:
    if policy.tokenizer is None:
        raise InputError("Code is parsed as text. Pass DiffusionPolicy(model, tokenizer=...).")
    input_ids = batch["input_ids"].cpu().numpy()
    is_text = batch["loss_mask"].cpu().numpy() & ~np.isin(input_ids, policy.end_tokens)
    depths = np.full_like(input_ids, NOT_CODE)
    for row, flags in enumerate(is_text):
        # Each of the assistant's turns is a text of its own.
        edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2):
            text = SourceText(policy.tokenizer, input_ids[row, start:end].tolist(), language)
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
