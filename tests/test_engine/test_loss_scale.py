import pytest
import torch

from tests import tiny
from thinkrl.engine import loss_scale
from thinkrl.models import CausalPolicy
from thinkrl.registry import ALGORITHM_REGISTRY


def make(dtype=torch.float16):
    policy = CausalPolicy(tiny.make_model(), compute_dtype=dtype)
    return ALGORITHM_REGISTRY["dr_grpo"](policy, max_grad_norm=None)


def with_rewards_times(factor):
    rows = tiny.grouped_rows()
    return {**rows, "rewards": rows["rewards"] * factor}


def test_a_gradient_too_small_for_float16_survives(monkeypatch):
    rows = with_rewards_times(1e-4)
    expected = tiny.applied_gradient(make(torch.float32), rows)
    tiny.assert_same_direction(tiny.applied_gradient(make(), rows), expected, 0.02)

    monkeypatch.setattr(loss_scale, "_START", 1.0)
    assert (tiny.applied_gradient(make(), rows) - expected).norm() > 0.1 * expected.norm()


def test_an_overflow_costs_no_update():
    rows, algorithm = with_rewards_times(1e5), make()
    expected = tiny.applied_gradient(make(torch.float32), rows)
    tiny.assert_same_direction(tiny.applied_gradient(algorithm, rows), expected, 0.02)

    metrics = algorithm.training_step(rows)
    assert metrics["skipped_updates"] == 0
    assert metrics["loss_scale"] < 2**14
    resumed = make()
    resumed.load_state_dict(algorithm.state_dict())
    assert resumed.training_step(tiny.grouped_rows())["loss_scale"] == metrics["loss_scale"]


def test_a_gradient_that_overflows_at_every_scale_is_skipped_and_leaves_the_scale():
    algorithm = make()
    before = tiny.flat_weights(algorithm.policy)
    metrics = algorithm.training_step(with_rewards_times(1e20))
    assert (metrics["skipped_updates"], metrics["loss_scale"]) == (1, 2**14)
    assert torch.equal(tiny.flat_weights(algorithm.policy), before)


@pytest.mark.parametrize(
    ("dtype", "scales"), [(torch.float16, [2**14, 2**15]), (torch.bfloat16, [None, None])]
)
def test_the_scale_rises_while_nothing_overflows(monkeypatch, dtype, scales):
    monkeypatch.setattr(loss_scale, "_GROWTH_INTERVAL", 2)
    algorithm = make(dtype)
    assert [
        algorithm.training_step(tiny.grouped_rows()).get("loss_scale") for _ in scales
    ] == scales
