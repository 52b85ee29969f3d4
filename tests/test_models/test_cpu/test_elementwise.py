"""The element-wise C kernels against torch's own operations."""

import functools
import math

import pytest
import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaAttention, apply_rotary_pos_emb

from tests import tiny
from tests.test_models.test_gpu.helpers import assert_scores_as_transformers
from thinkrl.models import CausalPolicy
from thinkrl.models.kernels.elementwise import Recomputation, rms_norm, swiglu
from thinkrl.models.kernels.head import chunked_logprobs
from thinkrl.models.kernels.rotary import rotate

pytestmark = pytest.mark.usefixtures("c_kernels")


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


def test_rms_norm_of_many_rows_is_the_same_on_any_number_of_threads(threads):
    inputs, found = (random(301, 531), random(531)), []
    for count in (1, 3):
        threads(count)
        found.append(results(lambda x, w: rms_norm(x, w, 1e-5), *inputs))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    expected = results(lambda x, w: functional.rms_norm(x, [531], w, 1e-5), *inputs)
    torch.testing.assert_close(found[0], expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("shape", [(7, 24), (301, 531)])
def test_swiglu(shape, threads):
    threads(2)
    inputs = random(1, *shape) * 40, random(*shape)[None]
    expected = results(lambda gate, up: functional.silu(gate) * up, *inputs)
    torch.testing.assert_close(results(swiglu, *inputs), expected)


def test_an_output_that_was_changed_in_place_is_not_computed_again():
    output = swiglu(random(2, 3), random(2, 3)).mul_(2)
    function, inputs = Recomputation.of(output)
    assert function(*inputs).equal(output)


@pytest.mark.parametrize("size", [2, 22, 64])
def test_rotary(size):
    states, (cos, sin) = (
        random(2, 5, 3, size).transpose(1, 2),
        random(2, 2, 5, size).detach().flip(1),
    )
    expected = results(lambda x: apply_rotary_pos_emb(x, x, cos, sin)[0], states)
    torch.testing.assert_close(results(lambda x: rotate(x, cos, sin), states), expected)


@pytest.mark.parametrize(
    ("architecture", "is_fused"),
    # Cohere pairs neighbouring features, and Qwen3.5 rotates only some.
    [("llama", True), ("gemma3_text", True), ("cohere", False), ("qwen3_5_text", False)],
)
def test_only_the_usual_rotary_embedding_is_fused(architecture, is_fused, kernels_called):
    model = tiny.make_model(architecture, num_attention_heads=4, intermediate_size=48)
    assert_scores_as_transformers(CausalPolicy(model))
    assert ("rotary" in kernels_called) == is_fused


@pytest.mark.parametrize("chunk_size", [10, 700, 10**6])
@pytest.mark.parametrize("scale", [1, 100])
def test_the_heads_softmax(chunk_size, scale, kernels_called):
    torch.manual_seed(0)
    head, targets = torch.nn.Linear(8, 531), torch.randint(531, [10])

    def in_chunks(hidden, *_):
        options = {"with_entropy": True, "chunk_size": chunk_size}
        return torch.stack(chunked_logprobs(hidden, head, targets, 0.6, **options))

    def whole(hidden, *_):
        distribution = torch.distributions.Categorical(logits=head(hidden).double() / 0.6)
        return torch.stack([distribution.log_prob(targets), distribution.entropy()]).float()

    inputs = random(10, 8) * scale, head.weight, head.bias
    pairs = zip(results(in_chunks, *inputs), results(whole, *inputs), strict=True)
    for actual, expected in pairs:
        tiny.assert_same_direction(actual, expected)
    assert kernels_called == {"softmax_sums", "softmax_gradient"}


@pytest.mark.parametrize("chunk_size", [2, 100])
def test_a_token_that_is_ruled_out_has_no_probability_and_a_nan_is_not_hidden(chunk_size):
    head, targets = torch.nn.Linear(1, 4), torch.tensor([1, 1])
    head.weight.data[:], head.bias.data[:] = 1, torch.tensor([0, 0, -torch.inf, -torch.inf])
    hidden = torch.tensor([[3], [torch.nan]])
    logprobs, _ = chunked_logprobs(hidden, head, targets, chunk_size=chunk_size)
    torch.testing.assert_close(logprobs, torch.tensor([0.5, torch.nan]).log(), equal_nan=True)


def test_a_large_vocabularys_unlikely_tokens_all_count():
    head, count = torch.nn.Linear(1, 250_001, bias=False), 250_000
    head.weight.data[0], head.weight.data[1:] = 0, -17
    logprobs, _ = chunked_logprobs(torch.ones(1, 1), head, torch.tensor([0]))
    assert logprobs.item() == pytest.approx(-math.log1p(count * math.exp(-17)), abs=1e-5)


def test_a_users_wrapper_of_the_attention_layers_still_runs(monkeypatch):
    policy, calls = CausalPolicy(tiny.make_model()), []
    own = LlamaAttention.forward

    @functools.wraps(own)
    def halved(*args, **kwargs):
        calls.append(1)
        return own(*args, **kwargs)[0] / 2, None

    monkeypatch.setattr(LlamaAttention, "forward", halved)
    assert_scores_as_transformers(policy)
    assert calls
