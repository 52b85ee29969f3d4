"""Gradients that are added straight to `.grad`."""

import pytest
import torch

from tests import tiny
from thinkrl.data import Batch
from thinkrl.models import CausalPolicy
from thinkrl.models.kernels import cpu_linear
from thinkrl.models.kernels.accumulation import accumulating_in_place
from thinkrl.models.patching import forwards_replaced


@pytest.fixture(autouse=True)
def as_for_a_large_model(monkeypatch):
    monkeypatch.setattr(cpu_linear, "_LEAST_WEIGHTS", 0)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "phi"])  # The first one's head is tied.
def test_two_passes_sum_to_the_gradient_of_transformers(architecture, checkpointing):
    model = tiny.make_model(architecture, pad_token_id=5)
    policy, parts = CausalPolicy(model, activation_checkpointing=checkpointing), []
    for seed in range(2):
        parts.append(rows := tiny.grouped_rows(seed=seed))
        rows["input_ids"][:, 1] = 5
        loss = policy.score(Batch.from_mapping(rows)).logprobs.sum()
        with accumulating_in_place():
            loss.backward()
    expected = tiny.gradient_of(sum(tiny.score_one_by_one(model, r)[0].sum() for r in parts), model)
    tiny.assert_same_direction(torch.cat([w.grad.flatten() for w in model.parameters()]), expected)


def loss_of(layer):
    with forwards_replaced(cpu_linear.faster_linears(layer)):
        return layer(torch.ones(3, 2)).sum()


@pytest.fixture
def layer():
    layer = torch.nn.Linear(2, 1, bias=False)
    layer.weight.grad = torch.ones(1, 2)
    return layer


def test_no_gradient_is_made_beside_the_sum(layer):
    loss, returned = loss_of(layer), []
    node = loss.grad_fn.next_functions[0][0]
    node.register_hook(lambda gradients, _: returned.extend(gradients))
    with accumulating_in_place():
        loss.backward()
    assert returned == [None, None]
    assert layer.weight.grad.tolist() == [[4, 4]]


def test_a_users_hook_still_gets_the_gradient(layer):
    layer.weight.register_hook(lambda gradient: 10 * gradient)
    with accumulating_in_place():
        loss_of(layer).backward()
    assert layer.weight.grad.tolist() == [[31, 31]]


def test_outside_the_block_a_gradient_can_be_asked_for_without_changing_the_sum(layer):
    assert torch.autograd.grad(loss_of(layer), layer.weight)[0].tolist() == [[3, 3]]
    assert layer.weight.grad.tolist() == [[1, 1]]
