from types import SimpleNamespace

import pytest
import torch

from tests import tiny
from tests.test_models.test_looped import ouro
from thinkrl.data.batch import Batch
from thinkrl.engine.microbatching import DataParallel
from thinkrl.models import CausalPolicy
from thinkrl.registry import ALGORITHM_REGISTRY


@pytest.mark.parametrize("num_ranks", [2, 5, 9])
def test_each_unit_goes_whole_to_one_rank_and_lockstep_evens_the_passes(num_ranks):
    policy = CausalPolicy(tiny.make_model())
    batch = Batch.from_mapping({**tiny.grouped_rows(), "unit_ids": torch.arange(12) // 2})

    def shares(counts=None):
        talk = {"count": num_ranks, "all_gather": lambda *_: counts}
        ranks = [SimpleNamespace(index=index, **talk) for index in range(num_ranks)]
        return [DataParallel(own, bool(counts)).split(batch, policy, 20) for own in ranks]

    free = shares()
    parts = [part for share in free for part in share.own]
    assert sorted(row for part in parts for row in part) == list(range(12))
    assert all(row ^ 1 in part for part in parts for row in part)
    assert max(sum(map(len, share.own)) for share in free) <= 12 / num_ranks + 2
    assert not any(share.dummies for share in free)
    counts = [len(share.own) for share in free]
    assert {len(s.own) + len(s.dummies) for s in shares(counts)} == {max(counts)}


def test_a_rank_without_rows_adds_zeros_of_the_others_shape_and_type():
    rows, summed = tiny.grouped_rows(num_groups=1, group_size=1), []
    algorithm = ALGORITHM_REGISTRY["sft"](ouro.make_model())
    policy, batch, shared = algorithm.policy, Batch.from_mapping(rows), []

    def all_gather(work, phase):
        shared.append(work())
        return shared

    for index in (1, 0, 2):
        algorithm.engine.ranks = SimpleNamespace(
            index=index, count=3, all_gather=all_gather, all_reduce=lambda t, _: summed.extend(t)
        )
        algorithm.score(policy, batch, ("loop_logprobs",))

    expected = policy.score(batch, ("loop_logprobs",)).loop_logprobs
    assert [tensor.shape for tensor in summed] == [(*rows["input_ids"].shape, ouro.DEPTH)] * 3
    torch.testing.assert_close(sum(summed), expected)
