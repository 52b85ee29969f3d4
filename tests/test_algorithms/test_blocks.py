"""A step pads only a block of its rows at a time, which changes nothing but rounding."""

import math
import statistics

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from thinkrl.algorithms.advantages import gae, group_advantages
from thinkrl.algorithms.estimators.baselines import GroupMean
from thinkrl.data import Batch, Episode, Row, Task, Trace, blocks
from thinkrl.models import Policy, Scores
from thinkrl.registry import ALGORITHM_REGISTRY
from thinkrl.utils.tensors import tensors_in

LONGEST = 40


class Table(Policy):
    """Scores a token by its id alone, one row in a pass."""

    def __init__(self, seed):
        super().__init__()
        self.table = torch.nn.Parameter(-torch.rand(9, generator=torch.manual_seed(seed)))

    def score(self, batch, want=("logprobs",)):
        return Scores(dict.fromkeys(want, self.table[batch["input_ids"]] * batch["loss_mask"]))

    def split(self, batch, max_tokens):
        return [[row] for row in range(batch.num_rows)]

    def frozen_copy(self):
        return Table(seed=1).requires_grad_(False)

    def save_pretrained(self, folder):
        raise NotImplementedError


class Largest(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        sizes = [tensor.numel() for tensor in tensors_in((args, result))]
        self.entries = max([self.entries, *sizes])
        return result


def sampled_batch():
    """Five groups of two. One row is far the longest, and one episode has two rows."""
    rng = np.random.default_rng(0)

    def episode(*lengths):
        traces = [
            Trace(
                tuple(rng.integers(9, size=n)),
                (False, *(rng.random(n - 2) < 0.8), True),
                (-1.0,) * n,
                routed_experts=np.zeros((n, 4, 2), np.int8),
            )
            for n in lengths
        ]
        return Episode(Task(Row({}, ""), (), ()), (), tuple(traces), reward=rng.random())

    lengths = [[(3,), (LONGEST,)], [(4, 6), (5,)], [(7,), (3,)], [(2,), (4,)], [(5,), (5,)]]
    return Batch.from_groups([[episode(*own) for own in group] for group in lengths])


def make(name, **settings):
    critic = {"critic": Table(seed=2)} if name in ("ppo", "vapo") else {}
    return ALGORITHM_REGISTRY[name](Table(seed=0), learning_rate=0.1, **critic, **settings)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("grpo", {"minibatches": 2}), ("rloo", {}), ("vapo", {"kl_coef": 0.1}), ("star", {})],
)
def test_a_step_in_small_blocks_pads_no_whole_column_and_learns_the_same(
    name, settings, monkeypatch
):
    whole, in_blocks = make(name, **settings), make(name, **settings)
    expected = whole.learn(Batch(dict(sampled_batch())))
    monkeypatch.setattr(blocks, "BLOCK_SIZE", 1)
    with Largest() as largest:
        metrics = in_blocks.learn(sampled_batch())
    assert largest.entries <= 2 * LONGEST
    assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-6)
    torch.testing.assert_close(in_blocks.policy.table, whole.policy.table)


class CountsRows(GroupMean):
    def estimate(self, batch, rewards, penalties):
        return torch.full_like(rewards, len(penalties))


def test_an_override_of_a_built_in_estimator_sees_every_episode(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_SIZE", 1)
    grpo = make("grpo", advantage=f"{__name__}:CountsRows", advantage_scale="none")
    assert grpo.prepare(sampled_batch())["advantages"].unique().tolist() == [0, 10]


@pytest.mark.parametrize("length", [0, 1, 2, 37])
def test_gae_equals_its_recurrence(length):
    generator = torch.manual_seed(length)
    rewards, values, draws = torch.rand(3, 3, length, generator=generator, dtype=torch.float64)
    mask, lambdas, expected = draws < 0.7, [0.0, 0.9, 1.0], torch.zeros_like(rewards)
    for row, lam in enumerate(lambdas):
        next_value = advantage = 0.0
        for t in reversed(mask[row].nonzero()[:, 0].tolist()):
            delta = rewards[row, t] + 0.95 * next_value - values[row, t]
            expected[row, t] = advantage = delta + 0.95 * lam * advantage
            next_value = values[row, t]
    torch.testing.assert_close(
        gae(rewards, values, mask, 0.95, values.new_tensor(lambdas)), expected
    )


def test_groups_may_be_interleaved_flat_or_unscored():
    rewards = torch.tensor([1, 0.1, 4, 0.1, math.nan, 2, 0.1, math.inf, 5], dtype=torch.float64)
    advantages = group_advantages(rewards, torch.tensor([7, -1, 7, -1, 7, 7, -1, 3, 2]), eps=0)
    a, b, c = ((reward - 7 / 3) / statistics.stdev([1, 4, 2]) for reward in (1, 4, 2))
    assert advantages.tolist() == pytest.approx([a, 0, b, 0, 0, c, 0, 0, 0], abs=0, rel=1e-12)
