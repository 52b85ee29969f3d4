"""Log-probs and entropies from hidden states, without ever holding `[tokens, vocabulary]`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from thinkrl.models.kernels import native
from thinkrl.models.kernels.accumulation import running_gradient
from thinkrl.models.kernels.cpu_linear import add_linear, linear

# Logits held at a time. On a CPU, a chunk that stays in the cache is also the fastest.
_CPU_CHUNK, _GPU_CHUNK = 2**21, 2**26
# cuBLAS has its fast kernels only for rows that start at aligned addresses.
_ALIGNMENT = 64


@dataclass(frozen=True)
class LogitTransform:
    """What a model does around its output head. By default, nothing.

    Attributes:
        input_scale: What the trunk's output is multiplied by before the head.
        scale: What the head's output is multiplied by.
        softcap: The logits `z` then become `softcap * tanh(z / softcap)` (arXiv 2408.00118).
        vocab_size: Only this many of the head's outputs are logits. None is all.
    """

    input_scale: float = 1.0
    scale: float = 1.0
    softcap: float | None = None
    vocab_size: int | None = None

    def __call__(self, outputs: Tensor) -> Tensor:
        """Return the logits, in float32 or wider, for the head's outputs `[..., vocabulary]`."""
        logits = at_least_float32(outputs[..., : self.vocab_size])
        if self.softcap:
            return (logits * (self.scale / self.softcap)).tanh() * self.softcap
        return logits if self.scale == 1 else logits * self.scale


UNCHANGED = LogitTransform()


class LinearHead(NamedTuple):
    """An output head that is one matmul, and what follows it."""

    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform


def chunked_logprobs(
    hidden: Tensor,
    head: nn.Linear,
    targets: Tensor,
    temperature: float = 1.0,
    *,
    transform: LogitTransform = UNCHANGED,
    with_entropy: bool = False,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Score `targets` under `softmax(transform(head(hidden)) / temperature)`.

    The vocabulary is visited in slices, and the backward pass computes each slice again. Slicing
    the vocabulary, not the tokens, lets each row of the head's gradient be written just once. Under
    tensor parallelism each rank visits its own rows, and only three numbers a token are exchanged.

    The matmuls run in the dtype of `hidden` `[N, hidden]` or in autocast's, and the rest in float32
    or wider. `chunk_size` logits are held at a time. The results are log-probs `[N]`, and entropies
    `[N]` or None; both are differentiable.
    """
    hidden = in_compute_dtype(hidden)
    slicing, weight, bias = Slicing.of(
        hidden, LinearHead(head.weight, head.bias, transform), chunk_size
    )
    slicing = slicing._replace(temperature=temperature)
    logprobs, entropy = _ChunkedHead.apply(  # type: ignore[no-untyped-call]
        hidden, weight, bias, targets - slicing.first, slicing, with_entropy
    )
    return logprobs, entropy if with_entropy else None


def at_least_float32(values: Tensor) -> Tensor:
    """Widen half-precision values, which are too coarse for log-probs and their sums."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def in_compute_dtype(hidden: Tensor) -> Tensor:
    """Cast as autocast would. The backward pass runs outside it, and must get the same logits."""
    if torch.is_autocast_enabled(hidden.device.type) and hidden.dtype != torch.float64:
        return hidden.to(torch.get_autocast_dtype(hidden.device.type))
    return hidden


class Slicing(NamedTuple):
    """A way through a head's rows.

    `first` is the id of the weight's first row. The ranks of `mesh` hold the other rows.
    """

    width: int
    transform: LogitTransform
    temperature: float = 1.0
    first: int = 0
    mesh: DeviceMesh | None = None

    @classmethod
    def of(
        cls, hidden: Tensor, head: LinearHead, chunk_size: int | None
    ) -> tuple["Slicing", Tensor, Tensor | None]:
        """Return slices of `chunk_size` logits, with this rank's rows of the weight and bias."""
        chunk_size = chunk_size or (_CPU_CHUNK if hidden.device.type == "cpu" else _GPU_CHUNK)
        width = max(1, chunk_size // max(1, len(hidden)))
        if not hidden.is_cpu and width > _ALIGNMENT:
            width -= width % _ALIGNMENT
        slicing = cls(width, head.transform)
        weight, bias = head.weight, head.bias
        if not isinstance(weight, DTensor):
            return slicing, weight, bias
        mesh = weight.device_mesh
        first = mesh.get_local_rank() * len(weight) // mesh.size()
        own_bias = bias.to_local() if isinstance(bias, DTensor) else bias
        return slicing._replace(first=first, mesh=mesh), weight.to_local(), own_bias

    @property
    def slope(self) -> float:
        """The derivative of a logit by the head's output, before any cap."""
        return self.transform.scale / self.temperature

    def num_rows(self, weight: Tensor) -> int:
        """Return how many of the weight's rows give logits."""
        end = self.transform.vocab_size or self.first + len(weight)
        return max(0, min(len(weight), end - self.first))

    def slices(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield each slice of the vocabulary, with its weights and its logits `[N, width]`."""
        num_rows = self.num_rows(weight)
        for start in range(0, num_rows, self.width):
            span = slice(start, min(start + self.width, num_rows))
            rows = weight[span].to(hidden.dtype)
            offset = None if bias is None else bias[span].to(hidden.dtype)
            with torch.autocast(hidden.device.type, enabled=False):
                logits = self.transform(linear(hidden, rows, offset))
            yield span, rows, logits if self.temperature == 1 else logits.div_(self.temperature)

    def backward(
        self,
        gradient: Callable[[slice, Tensor], Tensor],
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        needs: Sequence[bool],
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the gradients of `hidden`, and of the weight and the bias if `needs` has them.

        `gradient` gives that of each slice's logits times `slope`, and may overwrite them.
        """
        softcap, grad_hidden = self.transform.softcap, at_least_float32(torch.zeros_like(hidden))
        total = running_gradient(weight) if needs[1] else None
        grad_weight = torch.empty_like(weight) if needs[1] and total is None else None
        grad_bias = torch.empty_like(bias) if needs[2] and bias is not None else None
        for span, rows, logits in self.slices(hidden, weight, bias):
            # A cap's slope is 1 - tanh ** 2.
            tanh = logits * (self.temperature / softcap) if softcap else None
            grad_logits = gradient(span, logits)
            if tanh is not None:
                grad_logits *= tanh.square_().neg_().add_(1)
            grad_logits = grad_logits.to(hidden.dtype)
            add_linear(grad_hidden, grad_logits, rows.T)
            if total is not None:
                add_linear(total[span], grad_logits.T, hidden.T)
            if grad_weight is not None:
                grad_weight[span] = linear(grad_logits.T, hidden.T)
            if grad_bias is not None:
                grad_bias[span] = grad_logits.sum(0)
        for own in (grad_weight, grad_bias):
            if own is not None:
                own[self.num_rows(weight) :].zero_()
        if self.mesh is not None:
            dist.all_reduce(grad_hidden, group=self.mesh.get_group())
        return grad_hidden.to(hidden.dtype), grad_weight, grad_bias


def _locate(targets: Tensor, span: slice) -> tuple[Tensor, Tensor]:
    """Return a valid column `[N, 1]` for each target, and whether it really lies in `span`."""
    columns = targets - span.start
    clamped = columns.clamp(0, span.stop - span.start - 1)
    return clamped[:, None], columns == clamped


def _softmax_sums(logits: Tensor, with_mean: bool) -> tuple[Tensor, Tensor]:
    """Return each row's log-sum-exp and, if asked, its mean logit under its softmax."""
    if native.takes(logits):
        sums = logits.new_empty(len(logits)), logits.new_empty(len(logits))
        native.call("softmax_sums", logits, *sums, *logits.shape)
        return sums
    log_sum = logits.logsumexp(1)
    return log_sum, logits.softmax(1).mul_(logits).sum(1) if with_mean else log_sum


def _softmax_gradient(
    logits: Tensor, log_sum: Tensor, mean: Tensor, offset: Tensor, slope: Tensor | None
) -> None:
    """Overwrite each logit `z` with `p * (offset + slope * (z - mean))`. The rest are `[N]`."""
    if native.takes(logits, log_sum, offset) and logits.is_contiguous():
        native.call("softmax_gradient", logits, log_sum, mean, offset, slope, *logits.shape)
        return
    factor = offset[:, None]
    if slope is not None:
        factor = factor + slope[:, None] * (logits - mean[:, None])
    logits.sub_(log_sum[:, None]).exp_().mul_(factor)


def over_ranks(
    chosen: Tensor, log_sum: Tensor, mean_logit: Tensor, mesh: DeviceMesh
) -> tuple[Tensor, Tensor, Tensor]:
    """Merge the ranks' parts of the softmax. Only the target's own rank has its logit."""
    own = DTensor.from_local(torch.stack([chosen, log_sum, mean_logit])[None], mesh, [Shard(0)])
    chosen, log_sum, mean_logit = own.full_tensor().unbind(1)
    return chosen.sum(0), log_sum.logsumexp(0), (log_sum.softmax(0) * mean_logit).sum(0)


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        slicing: Slicing,
        with_entropy: bool,
    ) -> tuple[Tensor, Tensor]:
        chosen = at_least_float32(hidden.new_zeros(len(hidden)))
        log_sum, mean_logit = torch.full_like(chosen, -torch.inf), torch.zeros_like(chosen)
        for span, _, logits in slicing.slices(hidden, weight, bias):
            columns, inside = _locate(targets, span)
            chosen = torch.where(inside, logits.gather(1, columns)[:, 0], chosen)
            slice_log_sum, slice_mean = _softmax_sums(logits, with_entropy)
            log_sum = torch.logaddexp(log_sum, slice_log_sum)
            if with_entropy:
                mean_logit = mean_logit.lerp(slice_mean, (slice_log_sum - log_sum).exp())
        if slicing.mesh is not None:
            chosen, log_sum, mean_logit = over_ranks(chosen, log_sum, mean_logit, slicing.mesh)
        ctx.save_for_backward(hidden, weight, bias, targets, log_sum, mean_logit)
        ctx.options = slicing, with_entropy
        return chosen - log_sum, log_sum - mean_logit

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor, grad_entropy: Tensor) -> tuple[Any, ...]:
        hidden, weight, bias, targets, log_sum, mean_logit = ctx.saved_tensors
        slicing, with_entropy = ctx.options
        grad_logprobs, grad_entropy = grad_logprobs * slicing.slope, grad_entropy * slicing.slope

        def gradient(span: slice, logits: Tensor) -> Tensor:
            # d logprob / d z = onehot - p, and d entropy / d z = -p * (z - E[z]).
            slope = -grad_entropy if with_entropy else None
            _softmax_gradient(logits, log_sum, mean_logit, -grad_logprobs, slope)
            columns, inside = _locate(targets, span)
            return logits.scatter_add_(1, columns, (grad_logprobs * inside)[:, None])

        gradients = slicing.backward(gradient, hidden, weight, bias, ctx.needs_input_grad)
        return *gradients, None, None, None
