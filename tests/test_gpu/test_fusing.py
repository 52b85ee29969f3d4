"""RMS norms as one kernel."""

import pytest
import torch

from tests import tiny
from tests.test_gpu.helpers import assert_scores_as_transformers, on_each_device
from thinkrl.models import CausalPolicy
from thinkrl.models.fusing import fused_norms
from thinkrl.models.modes import checkpointed_layers, forwards_replaced


def with_uneven_norms(architecture):
    model = tiny.make_model(architecture)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    return model


@pytest.mark.parametrize(
    ("architecture", "count"), [("llama", 5), ("qwen3", 9), ("gemma2", 0), ("gpt2", 0)]
)
def test_only_plain_norms_are_fused_and_the_gradient_stays(architecture, count):
    model, rows = with_uneven_norms(architecture), tiny.grouped_rows(1, 2)
    expected = tiny.gradient_of(tiny.score_one_by_one(model, rows)[0].sum(), model)
    norms = fused_norms(model)

    with forwards_replaced(norms), checkpointed_layers(model):
        logprobs = tiny.score_one_by_one(model, rows)[0]

    assert len(norms) == count
    assert not any("forward" in vars(module) for module in model.modules())
    tiny.assert_same_direction(tiny.gradient_of(logprobs.sum(), model), expected)


@on_each_device
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_policy_scores_as_transformers_does(checkpointing, device):
    model = with_uneven_norms("qwen3").to(torch.device(device))
    assert_scores_as_transformers(CausalPolicy(model, activation_checkpointing=checkpointing))
