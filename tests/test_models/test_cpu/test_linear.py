"""Float32 linear layers, by MKL and by oneDNN, which any x86 processor is made to take here."""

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
from thinkrl.models.kernels import cpu_linear, fusing, native
from thinkrl.models.patching import forwards_replaced


@pytest.fixture(autouse=True, params=["torch", "onednn", "onednn without C"])
def as_for_a_large_model(request, monkeypatch):
    if request.param != "torch" and platform.machine() != "x86_64":
        pytest.skip("needs oneDNN on x86")
    if request.param.endswith("without C"):
        request.getfixturevalue("without_c_kernels")
    monkeypatch.setattr(cpu_linear, "_prefers_onednn", lambda: request.param != "torch")
    monkeypatch.setattr(cpu_linear, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr(fusing, "_LEAST_RECOMPUTED", 0)


def count_matmuls(function):
    onednn = torch.ops.mkldnn, "_linear_pointwise"
    owner, name = onednn if cpu_linear._prefers_onednn() else (torch, "mm")
    with patch.object(owner, name, wraps=getattr(owner, name)) as counted:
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
        with forwards_replaced(fusing.cheaper_forwards(mlp) | cpu_linear.faster_linears(mlp)):
            output = mlp(hidden)
        output.sum().backward()

    assert count_matmuls(both_passes) == 9


def test_an_mlp_stores_neither_its_norms_output_nor_its_product():
    layer, hidden = tiny.make_model().model.layers[0], torch.randn(100, 32, requires_grad=True)
    if not native.takes(hidden):
        pytest.skip("needs the C kernels")
    with forwards_replaced(fusing.cheaper_forwards(layer) | cpu_linear.faster_linears(layer)):
        sizes = saved_elements(lambda: layer.mlp(layer.post_attention_layernorm(hidden)))
    assert sorted(size // 100 for size in sizes if size >= 3200) == [32, 48, 48]


def test_a_frozen_layer_does_not_store_its_input():
    layer = torch.nn.Linear(4, 3).requires_grad_(False)
    with forwards_replaced(cpu_linear.faster_linears(layer)):
        assert saved_elements(lambda: layer(torch.randn(9, 4, requires_grad=True))) == [12]


def test_autocast_and_no_rows_are_left_to_torch():
    layer = torch.nn.Linear(4, 3)
    with forwards_replaced(cpu_linear.faster_linears(layer)):
        assert layer(torch.empty(0, 4)).shape == (0, 3)
        with torch.autocast("cpu", torch.bfloat16):
            assert layer(torch.randn(2, 4)).dtype == torch.bfloat16


def test_an_input_of_the_wrong_width_gets_the_error_that_names_the_shapes():
    layer = torch.nn.Linear(4, 3)
    with (
        forwards_replaced(cpu_linear.faster_linears(layer)),
        pytest.raises(RuntimeError, match=r"cannot be multiplied \(2x5 and 4x3\)"),
    ):
        layer(torch.randn(2, 5))


def test_a_layer_that_another_library_has_patched_is_left_alone():
    layer = torch.nn.Linear(4, 3)
    layer.forward = torch.neg
    assert cpu_linear.faster_linears(layer) == {}
