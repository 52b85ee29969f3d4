"""The cheaper forward passes of norms and MLPs."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests import tiny
from tests.devices import on_each_device
from tests.test_models.test_gpu.helpers import assert_scores_as_transformers
from tests.test_models.test_packing import saved_elements
from thinkrl.models import CausalPolicy
from thinkrl.models.kernels import fusing
from thinkrl.models.patching import checkpointed_layers, forwards_replaced

SIZES = {"seed_oss": tiny.ARCHITECTURES["qwen3"]}


@pytest.fixture(autouse=True)
def recompute_at_any_size(monkeypatch):
    monkeypatch.setattr(fusing, "_LEAST_RECOMPUTED", 0)


def with_uneven_norms(architecture):
    model = tiny.make_model(architecture, **SIZES.get(architecture, {}))
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    return model


@pytest.mark.parametrize(
    ("architecture", "count"),
    # Gemma's norms add 1 to their weight. Seed-OSS's MLPs have dropout, so they run their own code.
    [("llama", 7), ("qwen3", 11), ("gemma2", 11), ("seed_oss", 5), ("gpt2", 0)],
)
def test_norms_and_plain_mlps_are_replaced_and_the_gradient_stays(architecture, count):
    model, rows = with_uneven_norms(architecture), tiny.grouped_rows(1, 2)
    expected = tiny.gradient_of(tiny.score_one_by_one(model, rows)[0].sum(), model)
    norms = fusing.cheaper_forwards(model)

    with forwards_replaced(norms), checkpointed_layers(model):
        logprobs = tiny.score_one_by_one(model, rows)[0]

    assert len(norms) == count
    assert not any("forward" in vars(module) for module in model.modules())
    tiny.assert_same_direction(tiny.gradient_of(logprobs.sum(), model), expected)


class AnyNorm(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(0.5, 2, 8))
        setattr(self, name, 0.3)

    def scaled(self, hidden, eps):
        return hidden * (hidden.square().mean(-1, keepdim=True) + eps).rsqrt()


class EpsNorm(AnyNorm):
    def forward(self, hidden):
        return self.scaled(hidden, self.eps) * self.weight + getattr(self, "bias", 0)


class FromOneNorm(AnyNorm):
    def forward(self, hidden):
        return self.scaled(hidden, self.variance_epsilon) * (1 + self.weight)


@pytest.mark.parametrize(
    ("kind", "name", "extra"),
    [
        (EpsNorm, "eps", {}),
        (FromOneNorm, "variance_epsilon", {}),
        (EpsNorm, "eps", {"variance_epsilon": 9.0}),
        (EpsNorm, "eps", {"bias": torch.nn.Parameter(torch.ones(8))}),
    ],
)
def test_a_norm_keeps_its_result_whatever_it_calls_its_settings(kind, name, extra):
    norm, hidden = kind(name), torch.linspace(-2, 3, 24).view(3, 8)
    for key, value in extra.items():
        setattr(norm, key, value)
    expected = norm(hidden)
    with forwards_replaced(fusing.cheaper_forwards(norm)):
        torch.testing.assert_close(norm(hidden), expected)


@on_each_device
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text"])
def test_a_policy_scores_as_transformers_does(architecture, checkpointing, device):
    model = with_uneven_norms(architecture).to(torch.device(device))
    assert_scores_as_transformers(CausalPolicy(model, activation_checkpointing=checkpointing))


@pytest.mark.usefixtures("without_c_kernels")
def test_an_mlp_stores_no_wide_activation_but_two_and_repeats_no_matrix_product():
    mlp, hidden = tiny.make_model().model.layers[0].mlp, torch.randn(7, 32, requires_grad=True)

    def count():
        wide = saved_elements(lambda: mlp(hidden)).count(7 * 48)
        with FlopCounterMode(display=False) as counter:
            mlp(hidden).sum().backward()
        return wide, counter.get_total_flops() / (2 * 7 * 32 * 48)

    assert count() == (4, 9)
    with forwards_replaced(fusing.cheaper_forwards(mlp)):
        assert count() == (2, 9)
