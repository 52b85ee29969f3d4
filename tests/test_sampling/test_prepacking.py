"""Decoding with prepacked weights."""

import platform

import pytest
import torch

from tests import tiny
from tests.test_models.cases import few
from tests.test_sampling.test_local import make_requests, make_sampler
from thinkrl.data import Batch
from thinkrl.models.kernels import onednn_linear
from thinkrl.sampling import prepacking


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 packs")
@pytest.mark.parametrize("architecture", few(["llama", "qwen2", "phi"], "phi"))
def test_logprobs_are_those_of_transformers_also_after_the_weights_change(
    architecture, monkeypatch
):
    monkeypatch.setattr(onednn_linear, "_LEAST_WEIGHTS", 0)
    model = tiny.make_model(architecture)
    sampler = make_sampler(model)
    for _ in range(2):
        with torch.profiler.profile() as profile:
            batch = Batch.from_traces(sampler.sample(make_requests(max_new_tokens=9)))
        assert any(event.name == "mkldnn::_linear_pointwise" for event in profile.events())
        expected = tiny.score_one_by_one(model, batch)[0]
        torch.testing.assert_close(batch["sampler_logprobs"], expected, atol=1e-4, rtol=0)
        model.lm_head.weight.data.neg_()
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 packs")
def test_the_second_copy_of_the_weights_is_bounded(monkeypatch):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3)))
    monkeypatch.setattr(prepacking, "_MOST_BYTES", 2 * 256 * 256 * 4)
    with prepacking.prepacked_linears(model):
        assert ["forward" in vars(layer) for layer in model] == [True, True, False]
