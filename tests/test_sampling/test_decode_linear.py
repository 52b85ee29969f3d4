"""The linear layers of a decoding pass: the C kernel, and prepacked weights without it."""

import platform
from unittest.mock import patch

import pytest
import torch

from tests import tiny
from tests.test_models.cases import few
from tests.test_sampling.test_local import make_requests, make_sampler
from thinkrl.data import Batch
from thinkrl.models.kernels import cpu_linear, native
from thinkrl.sampling import decode_linear

only_x86_packs = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 packs")


def assert_samples_as_transformers(architecture, monkeypatch, owner, kernel):
    monkeypatch.setattr(cpu_linear, "_LEAST_WEIGHTS", 0)
    model = tiny.make_model(architecture)
    sampler = make_sampler(model)
    for _ in range(2):
        with patch.object(owner, kernel, wraps=getattr(owner, kernel)) as counted:
            batch = Batch.from_traces(sampler.sample(make_requests(max_new_tokens=9)))
        assert counted.call_count
        expected = tiny.score_one_by_one(model, batch)[0]
        torch.testing.assert_close(batch["sampler_logprobs"], expected, atol=1e-4, rtol=0)
        model.lm_head.weight.data.neg_()
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("architecture", few(["llama", "qwen2", "phi"], "phi"))
def test_logprobs_are_those_of_transformers_also_after_the_weights_change(
    architecture, monkeypatch, c_kernels
):
    assert_samples_as_transformers(architecture, monkeypatch, c_kernels, "decode_linear")


@only_x86_packs
def test_so_are_those_with_prepacked_weights(monkeypatch, without_c_kernels):
    assert_samples_as_transformers("phi", monkeypatch, torch.ops.mkldnn, "_linear_pointwise")


@pytest.mark.parametrize("rows", [1, 15, 16, 17, 33, 128, 129])
@pytest.mark.parametrize(("inputs", "outputs"), [(257, 259), (64, 1026), (70_000, 1)])
def test_any_sizes_give_the_product_in_float64(rows, inputs, outputs, c_kernels):
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(inputs, outputs), torch.randn(inputs, rows).T[None]
    with torch.no_grad(), decode_linear.decoding_linears(layer):
        actual = layer(hidden)
    expected = hidden.double() @ layer.weight.double().T + layer.bias
    torch.testing.assert_close(actual, expected.float(), atol=2e-5, rtol=0)


def test_an_input_of_the_wrong_width_never_reaches_the_kernel(c_kernels):
    layer = torch.nn.Linear(256, 256)
    with torch.no_grad(), decode_linear.decoding_linears(layer):
        assert native.takes(layer.weight)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            layer(torch.randn(2, 255))


@only_x86_packs
def test_nor_does_it_reach_the_prepacked_weights(without_c_kernels):
    layer = torch.nn.Linear(256, 256)
    with torch.no_grad(), decode_linear.decoding_linears(layer):
        assert "forward" in vars(layer)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            layer(torch.randn(2, 255))


@only_x86_packs
def test_the_second_copy_of_the_weights_is_bounded(monkeypatch, without_c_kernels):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3)))
    monkeypatch.setattr(decode_linear, "_MOST_PACKED_BYTES", 2 * 256 * 256 * 4)
    with decode_linear.decoding_linears(model):
        assert ["forward" in vars(layer) for layer in model] == [True, True, False]
