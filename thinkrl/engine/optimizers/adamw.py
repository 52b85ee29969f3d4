"""AdamW (arXiv 1711.05101) for bfloat16 weights and 8-bit moments."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from thinkrl.engine.config import OptimizerChoice, OptimizerConfig
from thinkrl.engine.optimizers import quantized_moments, rounding
from thinkrl.engine.optimizers.noise import RoundingNoise
from thinkrl.utils.accelerator import accelerator_of

# Numbers updated at a time. A CPU is fastest within its cache, and a GPU with few launches.
_CPU_CHUNK, _GPU_CHUNK = 2**17, 2**24
# As in bitsandbytes: norms and biases are too small to be worth any error.
_LEAST_QUANTIZED = 4096

Group = dict[str, Any]
"""A parameter group of torch."""


def has_fused_adamw(device: torch.device) -> bool:
    """Return whether torch has one kernel for the whole update there."""
    return device.type == "cpu" or accelerator_of(device) is not None


class ChunkedAdamW(torch.optim.Optimizer):
    """Widens one chunk of a weight at a time to float32, for torch's own kernel to update.

    So the step needs about 0.5 GB on a GPU, however large a weight is, and makes no host sync.

    Args:
        groups: The weights and their learning rates.
        config: The hyperparameters.
        choice: The precision of the moments, and the rounding.
        rounded: The weights whose values must stay those of bfloat16.
        seed: With a weight's place and its number of updates, it decides all rounding.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        config: OptimizerConfig,
        choice: OptimizerChoice,
        rounded: Collection[Tensor],
        seed: int,
    ) -> None:
        defaults = {"betas": config.adam_betas, "eps": config.adam_eps}
        super().__init__(groups, {**defaults, "weight_decay": config.weight_decay})
        weights = [weight for group in self.param_groups for weight in group["params"]]
        for weight in weights:
            if not weight.is_contiguous():
                weight.data = weight.data.contiguous()
        self._places = {weight: place for place, weight in enumerate(weights)}
        self._rounded = set(rounded)
        self._is_quantized = choice.name == "adamw_8bit"
        self._is_compensated = choice.rounding == "compensated"
        largest = max(weight.numel() for weight in weights)
        is_random = self._is_quantized or (self._rounded and not self._is_compensated)
        self._noise = {
            device: RoundingNoise(min(largest, _chunk_size(device)), device, seed)
            for device in {weight.device for weight in weights if is_random}
        }

    def new_state(self, weight: Tensor, device: torch.device | str) -> dict[str, Any]:
        """Return the state that a weight starts with, on `device`."""
        dtype = torch.promote_types(weight.dtype, torch.float32)
        like = torch.empty((), dtype=dtype, device=device).expand(weight.shape)
        state: dict[str, Any] = {"step": 0, **self._new_moments(weight, like)}
        if self._is_compensated and weight in self._rounded:
            state["compensation"] = like.new_zeros(like.shape, dtype=torch.int16)
        return state

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every weight that has a gradient."""
        due = [(w, g) for g in self.param_groups for w in g["params"] if w.grad is not None]
        # Memory must run out before any weight has changed, or the run could not be saved. So all
        # the state comes first, and then the weight with the largest temporaries.
        for weight, _ in due:
            if not self.state[weight]:
                self.state[weight] = self.new_state(weight, weight.device)
        for weight, group in sorted(due, key=lambda pair: -self._working_size(pair[0])):
            self._update(weight, weight.grad.flatten(), group)
            self.state[weight]["step"] += 1

    def _working_size(self, weight: Tensor) -> int:
        return min(weight.numel(), _chunk_size(weight.device))

    def _new_moments(self, weight: Tensor, like: Tensor) -> dict[str, Tensor]:
        if self._has_8_bits(weight):
            return quantized_moments.new_moments(like)
        return {key: like.new_zeros(like.shape) for key in ("exp_avg", "exp_avg_sq")}

    def _has_8_bits(self, weight: Tensor) -> bool:
        return self._is_quantized and weight.numel() >= _LEAST_QUANTIZED

    def _update(self, weight: Tensor, gradient: Tensor, group: Group) -> None:
        state, is_fused = self.state[weight], has_fused_adamw(weight.device)
        for span in _chunks(slice(0, weight.numel()), weight.device):
            values = self._read(weight, span)
            if self._has_8_bits(weight):
                first, second = (m.to(values) for m in quantized_moments.read_moments(state, span))
            else:
                first, second = (state[key].view(-1)[span] for key in ("exp_avg", "exp_avg_sq"))
            place = weight.device if is_fused else "cpu"
            adamw(
                [values],
                [gradient[span].to(values)],
                [first],
                [second],
                [],
                [torch.full((), state["step"], dtype=torch.float32, device=place)],
                fused=is_fused,
                amsgrad=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                maximize=False,
            )
            if self._has_8_bits(weight):
                draw = partial(self._draw, weight, span)
                quantized_moments.write_moments(state, span, (first, second), draw)
            self._write(weight, span, values)

    def _read(self, weight: Tensor, span: slice) -> Tensor:
        """Return a span `[N]` of the flat weight in float32 or wider. It may be a view."""
        stored, compensation = weight.view(-1)[span], self.state[weight].get("compensation")
        if compensation is not None:
            return rounding.with_compensation(stored, compensation.view(-1)[span])
        return stored.to(torch.promote_types(weight.dtype, torch.float32))

    def _write(self, weight: Tensor, span: slice, values: Tensor) -> None:
        """Store what `_read` returned, once it has been updated."""
        if weight not in self._rounded:
            if values.dtype != weight.dtype:
                weight.view(-1)[span].copy_(values)
            return
        for chunk, part in zip(
            _chunks(span, weight.device), values.split(_chunk_size(weight.device)), strict=True
        ):
            stored = weight.view(-1)[chunk]
            if self._is_compensated:
                compensation = self.state[weight]["compensation"].view(-1)[chunk]
                rounding.round_compensated(part, stored, compensation)
            else:
                noise = self._draw(weight, chunk, len(part), "weight")
                rounding.round_stochastically(part, stored, noise)

    def _draw(self, weight: Tensor, span: slice, count: int, purpose: str) -> Tensor:
        address = (self._places[weight], self.state[weight]["step"], span.start, purpose)
        return self._noise[weight.device].draw(count, *address)


def _chunk_size(device: torch.device) -> int:
    return _GPU_CHUNK if accelerator_of(device) else _CPU_CHUNK


def _chunks(span: slice, device: torch.device) -> Iterator[slice]:
    size = _chunk_size(device)
    for start in range(span.start, span.stop, size):
        yield slice(start, min(start + size, span.stop))
