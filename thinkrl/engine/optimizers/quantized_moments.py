"""Adam's two moments in a byte each, with a scale for each block (arXiv 2110.02861).

The paper's codes can round a second moment to zero under a first that is not, and the update then
explodes. Here the second moment's code is logarithmic and has no zero, and the first moment is
stored as a multiple of the second's root, which bounds the error of the update itself. Both are
rounded stochastically: a decay of 0.999 is far below one step of any 8-bit code.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from thinkrl.engine.optimizers.noise import NUM_LEVELS

BLOCK_SIZE = 256
_MOST_SIGNED, _MOST_UNSIGNED = 127, 255
# Steps of 9%, which reach down to 2 ** -32 of a block's largest second moment.
_CODES_PER_DOUBLING = 8
# Its square is still a normal float32.
_LEAST_ROOT = 1e-18


def new_moments(like: Tensor) -> dict[str, Tensor]:
    """Return moments of zero for a weight: codes `[blocks, 256]` and scales `[blocks, 1]`."""
    blocks = -(-like.numel() // BLOCK_SIZE)
    return {
        "exp_avg": like.new_zeros(blocks, BLOCK_SIZE, dtype=torch.int8),
        "exp_avg_scale": like.new_zeros(blocks, 1, dtype=torch.float32),
        "exp_avg_sq": like.new_zeros(blocks, BLOCK_SIZE, dtype=torch.uint8),
        "exp_avg_sq_scale": like.new_zeros(blocks, 1, dtype=torch.float32),
    }


def read_moments(state: Mapping[str, Tensor], span: slice) -> tuple[Tensor, Tensor]:
    """Return both moments `[N]` in float32, for a span of the weight that starts at a block."""
    blocks, count = _blocks_of(span), span.stop - span.start
    second = state["exp_avg_sq"][blocks].float().sub_(_MOST_UNSIGNED).div_(_CODES_PER_DOUBLING)
    second.exp2_().mul_(state["exp_avg_sq_scale"][blocks])
    first = _root(second).mul_(state["exp_avg"][blocks]).mul_(state["exp_avg_scale"][blocks])
    return first.view(-1)[:count], second.view(-1)[:count]


def write_moments(
    state: Mapping[str, Tensor],
    span: slice,
    moments: tuple[Tensor, Tensor],
    draw: Callable[[int, str], Tensor],
) -> None:
    """Store both moments `[N]`, which are overwritten. `draw(count, key)` gives int16 noise."""
    blocks = _blocks_of(span)
    first, second = map(_in_blocks, moments)

    def store(key: str, codes: Tensor, scale: Tensor, least: int, most: int) -> None:
        codes.add_(draw(codes.numel(), key).view_as(codes), alpha=1 / NUM_LEVELS)
        state[key][blocks].copy_(codes.round_().clamp_(least, most))
        state[f"{key}_scale"][blocks].copy_(scale)

    ratio = first.div_(_root(second))
    scale = ratio.abs().amax(1, keepdim=True).div_(_MOST_SIGNED).clamp_(min=_LEAST_ROOT)
    store("exp_avg", ratio.div_(scale), scale, -_MOST_SIGNED, _MOST_SIGNED)
    scale = second.clamp_(min=_LEAST_ROOT**2).amax(1, keepdim=True)
    codes = second.div_(scale).log2_().mul_(_CODES_PER_DOUBLING).add_(_MOST_UNSIGNED)
    store("exp_avg_sq", codes, scale, 0, _MOST_UNSIGNED)


def _root(second: Tensor) -> Tensor:
    return second.clamp(min=_LEAST_ROOT**2).sqrt_()


def _blocks_of(span: slice) -> slice:
    return slice(span.start // BLOCK_SIZE, -(-span.stop // BLOCK_SIZE))


def _in_blocks(values: Tensor) -> Tensor:
    padding = -len(values) % BLOCK_SIZE
    return (nn.functional.pad(values, (0, padding)) if padding else values).view(-1, BLOCK_SIZE)
