"""The masks under which a diffusion model's log-probs are estimated.

An estimator is a list of passes over one row. Each hides some tokens and weighs the log-probs of
some of those, and a token's estimate is its weighted sum over the passes.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from thinkrl.data.batch import Batch
from thinkrl.models.diffusion.config import DiffusionConfig, Estimator
from thinkrl.utils.errors import InputError

Flags = NDArray[np.bool_]
Steps = NDArray[np.int64]


class Pass(NamedTuple):
    """One forward pass over a row: the tokens that it hides, and the weights of their log-probs."""

    masked: Flags
    weights: NDArray[np.floating]


def with_estimator_masks(batch: Batch, settings: DiffusionConfig) -> Batch:
    """Add the masks of the estimator, drawn from the batch's `noise_seeds`."""
    is_sampled = "commit_steps" in batch
    estimator = settings.estimator or ("coupled" if is_sampled else "elbo")
    if estimator == "trajectory" and not is_sampled:
        raise InputError(
            "model.diffusion.estimator=trajectory needs the commit_steps of sampled completions. "
            "For demonstrations, use elbo."
        )
    rows = []
    for steps, rng in canvases(batch):
        draws = range(settings.draws if steps.any() else 0)
        passes = (p for _ in draws for p in _passes(estimator, steps, rng, settings))
        rows.append([Pass(masked, weights / settings.draws) for masked, weights in passes])
    return with_passes(batch, rows)


def canvases(batch: Batch) -> Iterator[tuple[Steps, Generator]]:
    """Yield for each row, without its padding, the step that wrote each token, and its generator.

    The step is 0 in the prompt, and 1 throughout a demonstration.
    """
    steps = batch.get("commit_steps", batch["loss_mask"]).long().cpu().numpy()
    lengths, seeds = batch["attention_mask"].sum(1).tolist(), batch["noise_seeds"].tolist()
    for row, length, seed in zip(steps, lengths, seeds, strict=True):
        yield row[:length], np.random.default_rng(seed)


def with_passes(batch: Batch, rows: Sequence[Sequence[Pass]]) -> Batch:
    """Store each row's passes as the columns `masks` and `mask_weights`, both `[B, T, passes]`."""
    shape = (*batch["input_ids"].shape, max([1, *map(len, rows)]))
    masks, weights = np.zeros(shape, dtype=bool), np.zeros(shape, dtype=np.float32)
    for row, passes in enumerate(rows):
        for index, own in enumerate(passes):
            place = row, slice(len(own.masked)), index
            masks[place], weights[place] = own
    device = batch["input_ids"].device
    return batch.with_columns(
        masks=torch.from_numpy(masks).to(device), mask_weights=torch.from_numpy(weights).to(device)
    )


def _passes(
    estimator: Estimator, steps: Steps, rng: Generator, settings: DiffusionConfig
) -> list[Pass]:
    match estimator:
        case "one_step":
            return one_step(steps > 0, rng, settings.prompt_mask_rate)
        case "coupled":
            return coupled(steps > 0, rng)
        case "trajectory":
            return trajectory(steps, settings.merged_steps)
        case "elbo":
            return elbo(steps > 0, rng)


def one_step(canvas: Flags, rng: Generator, prompt_mask_rate: float) -> list[Pass]:
    """diffu-GRPO (arXiv 2504.12216): hide the whole completion, and some of the prompt."""
    return [Pass(canvas | (rng.random(len(canvas)) < prompt_mask_rate), canvas * 1.0)]


def coupled(canvas: Flags, rng: Generator) -> list[Pass]:
    """Coupled-GRPO (arXiv 2506.20639): hide all of it, a share t of it, and then the rest."""
    time = rng.uniform(0.2, 0.8)
    part = canvas & (rng.random(len(canvas)) < time)
    shares = ((canvas, 1.0), (part, time), (canvas & ~part, 1 - time))
    return [Pass(masked, masked / (2 * share)) for masked, share in shares]


def trajectory(steps: Steps, merged_steps: int) -> list[Pass]:
    """TraceRL (arXiv 2509.06949): score each step's tokens on the canvas that the step saw."""
    merged = -(-steps // merged_steps)
    return [Pass(merged >= step, (merged == step) * 1.0) for step in np.unique(merged[merged > 0])]


def elbo(canvas: Flags, rng: Generator) -> list[Pass]:
    """LLaDA's bound (arXiv 2502.09992): hide l of the L tokens, and weigh each by L / l."""
    positions = np.flatnonzero(canvas)
    count = int(rng.integers(len(positions))) + 1
    masked = np.zeros_like(canvas)
    masked[rng.permutation(positions)[:count]] = True
    return [Pass(masked, masked * (len(positions) / count))]
