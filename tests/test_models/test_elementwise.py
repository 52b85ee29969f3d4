"""The CPU's RMSNorm and SwiGLU against torch's own operations."""

import pytest
import torch
from torch.nn import functional

from thinkrl.models.kernels.elementwise import rms_norm, swiglu


def results(function, *inputs):
    output = function(*inputs)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, *torch.autograd.grad(output, [t for t in inputs if t.requires_grad], direction)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).requires_grad_()


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("size", [0, 1e-3, 1, 300])
def test_rms_norm_also_of_heads_that_are_transposed(size, is_frozen):
    hidden = (random(1, 5, 3, 16) * size).transpose(1, 2)
    inputs = hidden, random(16).requires_grad_(not is_frozen)
    expected = results(lambda x, w: functional.rms_norm(x, [16], w, 1e-5), *inputs)
    actual = results(lambda x, w: rms_norm(x, w, 1e-5), *inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_swiglu():
    inputs = random(1, 7, 24) * 20, random(7, 24)[None]
    expected = results(lambda gate, up: functional.silu(gate) * up, *inputs)
    torch.testing.assert_close(results(swiglu, *inputs), expected)
