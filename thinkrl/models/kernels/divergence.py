"""A student's divergence from its teacher over the whole vocabulary, a slice of it at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from thinkrl.models.kernels.head import Slicing, at_least_float32, in_compute_dtype, over_ranks
from thinkrl.models.kernels.logprobs import OutputHead

DivergenceName = Literal["reverse_kl", "forward_kl", "jsd"]

# For a token that a model rules out. Its probability is 0 all the same, and no product is NaN.
_LEAST_LOGPROB = -1e4


class Divergence(NamedTuple):
    """A divergence between the student's distribution p and the teacher's q (arXiv 2306.13649).

    `reverse_kl` is KL(p, q), `forward_kl` is KL(q, p), and `jsd` is beta KL(q, m) +
    (1 - beta) KL(p, m), with m = beta q + (1 - beta) p.
    """

    name: DivergenceName = "reverse_kl"
    beta: float = 0.5

    def between(self, log_p: Tensor, log_q: Tensor) -> Tensor:
        """Return `[N]` from both models' log-probs `[N, vocabulary]`."""
        if self.name != "jsd":
            return _kl(log_p, log_q) if self.name == "reverse_kl" else _kl(log_q, log_p)
        log_m = self.mixture(log_p, log_q)
        return self.beta * _kl(log_q, log_m) + (1 - self.beta) * _kl(log_p, log_m)

    def mixture(self, log_p: Tensor, log_q: Tensor) -> Tensor:
        """Return log m."""
        return torch.logaddexp(log_p + math.log1p(-self.beta), log_q + math.log(self.beta))


@dataclass(frozen=True)
class TeacherOutput:
    """The teacher's distribution at each trained token, before its logits are made.

    Attributes:
        hidden: `[N, hidden]`, the inputs of its head, in the precision of its matmuls.
        head: That head, with all its rows.
        divergence: What the student is to be measured by.
        has_own_prompts: Whether rows that share a prefix for the student may not for the teacher.
    """

    hidden: Tensor
    head: OutputHead
    divergence: Divergence
    has_own_prompts: bool = False


def token_divergences(
    hidden: Tensor,
    head: OutputHead,
    teacher: TeacherOutput,
    temperature: float,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the differentiable divergence `[N]`, and the reverse KL `[N]` without a gradient.

    `hidden` `[N, hidden]` goes into the student's `head`. Where one head is padded further than
    the other, both softmaxes are over the rows that they have in common. `chunk_size` logits of
    each model are held at a time, and the backward pass computes them again.
    """
    size = min(head.vocab_size, teacher.head.vocab_size)
    own, other = head.linear, teacher.head.linear
    if own is None or other is None:
        return _by_tokens(hidden, head, teacher, temperature, size)
    hidden, transform = in_compute_dtype(hidden), replace(own.transform, vocab_size=size)
    slicing, weight, bias = Slicing.of(hidden, own._replace(transform=transform), chunk_size)
    slicing = slicing._replace(temperature=temperature)
    rows = slice(slicing.first, slicing.first + len(weight))
    theirs = slicing._replace(transform=replace(other.transform, vocab_size=size))

    def teacher_logits() -> Iterator[Tensor]:
        offset = None if other.bias is None else other.bias[rows]
        return (logits for *_, logits in theirs.slices(teacher.hidden, other.weight[rows], offset))

    result: tuple[Tensor, Tensor] = _SlicedDivergence.apply(  # type: ignore[no-untyped-call]
        hidden, weight, bias, slicing, teacher_logits, teacher.divergence
    )
    return result


def _by_tokens(
    hidden: Tensor, head: OutputHead, teacher: TeacherOutput, temperature: float, size: int
) -> tuple[Tensor, Tensor]:
    """For a head that cannot be sliced, as under an adapter."""

    def logprobs(logits: Tensor) -> Tensor:
        scaled = at_least_float32(logits[:, :size].to(hidden.device)) / temperature
        return scaled.log_softmax(1).clamp(min=_LEAST_LOGPROB)

    def compare(logits: Tensor, teacher_rows: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            log_q = logprobs(teacher.head.logits(teacher_rows))
        log_p = logprobs(logits)
        return {"own": teacher.divergence.between(log_p, log_q), "kl": _kl(log_p.detach(), log_q)}

    results = head.by_tokens(compare, hidden, teacher.hidden)
    return results["own"], results["kl"]


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(1)


class _RunningSoftmax:
    """The log-sum-exp of logits that come in slices, and a mean under their softmax."""

    def __init__(self, like: Tensor) -> None:
        self.mean = at_least_float32(like.new_zeros(len(like)))
        self.log_sum = torch.full_like(self.mean, -torch.inf)

    def add(self, logits: Tensor, values: Tensor | None) -> None:
        slice_log_sum = logits.logsumexp(1)
        self.log_sum = torch.logaddexp(self.log_sum, slice_log_sum)
        if values is not None:
            slice_mean = logits.softmax(1).mul_(values).sum(1)
            self.mean = self.mean.lerp(slice_mean, (slice_log_sum - self.log_sum).exp())

    def finish(self, slicing: Slicing) -> tuple[Tensor, Tensor]:
        if slicing.mesh is None:
            return self.log_sum, self.mean
        return over_ranks(self.mean, self.log_sum, self.mean, slicing.mesh)[1:]


class _SlicedDivergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        slicing: Slicing,
        teacher_logits: Callable[[], Iterator[Tensor]],
        divergence: Divergence,
    ) -> tuple[Tensor, Tensor]:
        def slices() -> Iterator[tuple[Tensor, Tensor]]:
            own = (logits for *_, logits in slicing.slices(hidden, weight, bias))
            return ((z, u.to(z)) for z, u in zip(own, teacher_logits(), strict=True))

        # With z and u the two models' logits, KL(p, q) = E_p[z - u] - lse(z) + lse(u).
        student, teacher = _RunningSoftmax(hidden), _RunningSoftmax(hidden)
        for z, u in slices():
            student.add(z, gap := z - u)
            teacher.add(u, gap if divergence.name == "forward_kl" else None)
        (lse_p, gap_p), (lse_q, gap_q) = student.finish(slicing), teacher.finish(slicing)
        reverse_kl = gap_p - (lse_p - lse_q)
        # `offset` is the KL that the gradient subtracts.
        value = offset = (lse_p - lse_q) - gap_q if divergence.name == "forward_kl" else reverse_kl
        if divergence.name == "jsd":
            parts = reverse_kl.new_zeros(2, len(hidden))
            for z, u in slices():
                log_p, log_q = z.sub_(lse_p[:, None]), u.sub_(lse_q[:, None])
                log_m = divergence.mixture(log_p, log_q)
                parts += torch.stack([_kl(log_p, log_m), _kl(log_q, log_m)])
            if slicing.mesh is not None:
                dist.all_reduce(parts, group=slicing.mesh.get_group())
            value, offset = parts[0].lerp(parts[1], divergence.beta), parts[0]
        ctx.save_for_backward(hidden, weight, bias, lse_p, lse_q, offset)
        ctx.options = slicing, teacher_logits, divergence
        ctx.mark_non_differentiable(measured := reverse_kl.clone())
        return value.clone(), measured

    @staticmethod
    def backward(ctx: Any, grad_value: Tensor, _: Tensor) -> tuple[Any, ...]:
        hidden, weight, bias, lse_p, lse_q, offset = ctx.saved_tensors
        slicing, teacher_logits, divergence = ctx.options
        share = 1 - divergence.beta if divergence.name == "jsd" else 1
        factor = grad_value * slicing.slope * share
        teacher_slices = teacher_logits()

        def gradient(_: slice, logits: Tensor) -> Tensor:
            log_p = logits.sub_(lse_p[:, None])
            log_q = next(teacher_slices).to(logits).sub_(lse_q[:, None])
            if divergence.name == "forward_kl":
                return log_p.exp_().sub_(log_q.exp_()).mul_(factor[:, None])
            other = divergence.mixture(log_p, log_q) if divergence.name == "jsd" else log_q
            gap: Tensor = other.neg_().add_(log_p).sub_(offset[:, None])
            return gap.mul_(log_p.exp_()).mul_(factor[:, None])

        gradients = slicing.backward(gradient, hidden, weight, bias, ctx.needs_input_grad)
        return *gradients, None, None, None
