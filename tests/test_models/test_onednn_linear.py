"""Matmuls by oneDNN, which any x86 processor is made to take here."""

import platform
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests import tiny
from tests.test_models.cases import few
from tests.test_models.test_gpu.helpers import assert_scores_as_transformers
from tests.test_models.test_packing import saved_elements
from thinkrl.models import CausalPolicy
from thinkrl.models.kernels import fusing, onednn_linear
from thinkrl.models.patching import forwards_replaced

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs oneDNN on x86")


@pytest.fixture(autouse=True)
def as_for_a_large_model_on_amd(monkeypatch):
    monkeypatch.setattr(onednn_linear, "_prefers_onednn", lambda: True)
    monkeypatch.setattr(onednn_linear, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr(fusing, "_LEAST_RECOMPUTED", 0)


def count_matmuls(function):
    kernel = torch.ops.mkldnn._linear_pointwise
    with patch.object(torch.ops.mkldnn, "_linear_pointwise", wraps=kernel) as counted:
        function()
    return counted.call_count


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", few(["llama", "qwen2", "phi"], "qwen2"))
def test_scores_and_gradients_equal_those_of_transformers(architecture, checkpointing):
    model = tiny.make_model(architecture)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(std=0.1)
    policy = CausalPolicy(model, activation_checkpointing=checkpointing)
    assert count_matmuls(lambda: assert_scores_as_transformers(policy)) > 0
    assert not any("forward" in vars(module) for module in model.modules())


def test_an_adapter_gets_the_gradient_that_it_gets_from_transformers():
    adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    policy = CausalPolicy(get_peft_model(tiny.make_model(), adapter))
    assert count_matmuls(lambda: assert_scores_as_transformers(policy)) > 0


def test_an_mlp_repeats_no_matmul_in_the_backward_pass():
    mlp, hidden = tiny.make_model().model.layers[0].mlp, torch.randn(7, 32, requires_grad=True)

    def both_passes():
        with forwards_replaced(fusing.cheaper_forwards(mlp) | onednn_linear.faster_linears(mlp)):
            output = mlp(hidden)
        output.sum().backward()

    assert count_matmuls(both_passes) == 9


def test_a_frozen_layer_does_not_store_its_input():
    layer = torch.nn.Linear(4, 3).requires_grad_(False)
    with forwards_replaced(onednn_linear.faster_linears(layer)):
        assert saved_elements(lambda: layer(torch.randn(9, 4, requires_grad=True))) == [12]


def test_autocast_and_no_rows_are_left_to_torch():
    layer = torch.nn.Linear(4, 3)
    with forwards_replaced(onednn_linear.faster_linears(layer)):
        assert layer(torch.empty(0, 4)).shape == (0, 3)
        with torch.autocast("cpu", torch.bfloat16):
            assert layer(torch.randn(2, 4)).dtype == torch.bfloat16


def test_a_layer_that_another_library_has_patched_is_left_alone():
    layer = torch.nn.Linear(4, 3)
    layer.forward = torch.neg
    assert onednn_linear.faster_linears(layer) == {}
