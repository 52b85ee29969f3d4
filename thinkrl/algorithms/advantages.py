"""From rewards to advantages."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from thinkrl.utils.metrics import describe_parts


def group_advantages(
    rewards: Tensor,
    group_ids: Tensor,
    *,
    baseline: Literal["group_mean", "leave_one_out"] = "group_mean",
    scale: Literal["group_std", "batch_std", "none"] = "group_std",
    eps: float = 1e-6,
) -> Tensor:
    """Compare each reward with the others for the same prompt: (R - baseline) / (std + eps).

    A row without a reward gets 0 and stays out of the statistics. A flat group gets exactly 0,
    where dividing its rounding residue by its spread could give anything.

    Args:
        rewards: `[B]`, NaN where there is none.
        group_ids: `[B]`.
        baseline: The group's mean (GRPO, arXiv 2402.03300), or that of its other rows (RLOO,
            arXiv 2402.14740).
        scale: Whose standard deviation to divide by. It has n - 1 in its denominator.
        eps: Added to the standard deviation.

    Returns:
        `[B]`.
    """
    values = rewards.double().cpu()
    groups = _Groups.of(values, group_ids)
    centred = values - groups.means
    if baseline == "leave_one_out":
        centred = centred * groups.sizes / (groups.sizes - 1)
    if scale != "none":
        peers = groups if scale == "group_std" else _Groups.of(values, torch.zeros(len(values)))
        centred = centred / (peers.stds + eps)
    advantages = torch.where(values.isfinite() & groups.varies, centred, 0)
    return advantages.to(rewards.device, torch.promote_types(rewards.dtype, torch.float32))


def normalized_sum(
    totals: Tensor, parts: Sequence[tuple[Tensor, Tensor]], group_ids: Tensor, eps: float
) -> Tensor:
    """Return `[B]`: the weighted sum of rewards that are each standardised within their groups.

    Args:
        totals: `[B]`, the plain sum. Where it is NaN, so is the result.
        parts: Each reward's scores and weights, both `[B]`. A NaN score adds nothing.
        group_ids: `[B]`.
        eps: Added to each standard deviation.
    """
    total = torch.where(totals.isfinite(), 0, totals)
    for scores, weights in parts:
        scored = torch.where(totals.isfinite(), scores, torch.nan)
        total = total + weights * group_advantages(scored, group_ids, eps=eps)
    return total


def group_stds(rewards: Tensor, group_ids: Tensor) -> Tensor:
    """Return `[B]`: the standard deviation of the rewards in each row's group, or 0 of just one."""
    return _Groups.of(rewards.double().cpu(), group_ids).stds.to(rewards)


class _Groups(NamedTuple):
    """For each row, `[B]`, the statistics of the finite values in its group."""

    sizes: Tensor
    means: Tensor
    stds: Tensor
    varies: Tensor

    @classmethod
    def of(cls, values: Tensor, group_ids: Tensor) -> "_Groups":
        """This runs on the CPU, as a GPU adds in an order that differs between ranks and runs."""
        groups, scored = group_ids.cpu().unique(return_inverse=True)[1], values.isfinite()

        def reduce(terms: Tensor, how: str) -> Tensor:
            start, index = torch.zeros_like(values), groups[scored]
            return start.scatter_reduce(0, index, terms[scored], how, include_self=False)[groups]

        sizes = reduce(torch.ones_like(values), "sum")
        means = reduce(values, "sum") / sizes
        varies = reduce(values, "amax") > reduce(values, "amin")
        variances = reduce((values - means).square(), "sum") / (sizes - 1)
        return cls(sizes, means, torch.where(varies, variances.sqrt(), 0), varies)


def whiten(values: Tensor, mask: Tensor, eps: float = 1e-8) -> Tensor:
    """Give the masked entries of `[B, T]` mean 0 and variance 1 (with n - 1); the rest are 0."""
    return whitening([values[mask]], eps)(values, mask)


def whitening(parts: Sequence[Tensor], eps: float = 1e-8) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a `whiten` whose mean and variance are those of all the entries of `parts`."""
    count, moments = sum(map(len, parts)), describe_parts(parts)
    if count < 2 or moments.std == 0:
        return lambda values, mask: torch.zeros_like(values)
    factor = (moments.std**2 * count / (count - 1) + eps) ** -0.5

    def apply(values: Tensor, mask: Tensor) -> Tensor:
        return torch.where(mask, (values.double() - moments.mean) * factor, 0).to(values.dtype)

    return apply


def token_rewards(rewards: Tensor, mask: Tensor, penalties: Tensor) -> Tensor:
    """Return `[B, T]`: minus the `penalties`, plus each row's reward `[B]` on its last token."""
    is_last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return torch.where(is_last, rewards[:, None], 0) - torch.where(mask, penalties, 0)


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float | Tensor) -> Tensor:
    """Generalised advantage estimation (arXiv 1506.02438).

    A_t = delta_t + gamma lam A_(t+1), with delta_t = r_t + gamma V_(t+1) - V_t. Here t + 1 is the
    next trained token, so that a tool's output neither discounts a reward nor cuts it off.

    Args:
        rewards: r, `[B, T]`.
        values: V, `[B, T]`: the value of the state before each token. After the last it is 0.
        mask: `[B, T]`, the trained tokens.
        gamma: The discount.
        lam: A number, or `[B]`.

    Returns:
        `[B, T]`, 0 outside the mask.
    """
    lam = lam[:, None] if isinstance(lam, Tensor) and lam.ndim else lam
    # G_t = V_t + lam A_t = (1 - lam) V_t + lam r_t + gamma lam G_(t+1), which passes through an
    # untrained token unchanged.
    terms = torch.where(mask, (1 - lam) * values + lam * rewards, 0)
    factors = torch.where(mask, gamma * lam * terms.new_ones(()), 1)
    following = nn.functional.pad(_reverse_scan(terms, factors), (0, 1))[:, 1:]
    return torch.where(mask, rewards + gamma * following - values, 0).to(rewards.dtype)


def _reverse_scan(terms: Tensor, factors: Tensor) -> Tensor:
    """Solve x_t = terms_t + factors_t x_(t+1), which is 0 past the end, in log T steps."""
    if (length := terms.shape[1]) <= 1:
        return terms
    if length % 2:
        terms, factors = (nn.functional.pad(column, (0, 1)) for column in (terms, factors))
    # Each pair of positions acts as one, which gives x at the even ones, and those the odd ones.
    first, second = factors[:, ::2], factors[:, 1::2]
    even = _reverse_scan(terms[:, ::2].addcmul(first, terms[:, 1::2]), first * second)
    odd = terms[:, 1::2].addcmul(second, nn.functional.pad(even[:, 1:], (0, 1)))
    return torch.stack([even, odd], dim=2).flatten(1)[:, :length]


def rewards_to_go(rewards: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """Return the discounted sum of each trained token's reward and all later ones, `[B, T]`."""
    return gae(rewards, torch.zeros_like(rewards), mask, gamma, 1.0)
