from types import SimpleNamespace

import pytest
import torch

from tests import tiny
from thinkrl.algorithms.sharing import share_of
from thinkrl.data.batch import Batch
from thinkrl.models import CausalPolicy


@pytest.mark.parametrize("num_ranks", [2, 5, 9])
def test_each_unit_goes_whole_to_one_rank_and_lockstep_evens_the_passes(num_ranks):
    policy = CausalPolicy(tiny.make_model())
    batch = Batch.from_mapping({**tiny.grouped_rows(), "unit_ids": torch.arange(12) // 2})

    def shares(counts=None):
        talk = {"count": num_ranks, "on_each": lambda *_: counts}
        engines = [
            SimpleNamespace(ranks=SimpleNamespace(index=index, **talk), in_lockstep=bool(counts))
            for index in range(num_ranks)
        ]
        return [share_of(batch, policy, 20, engine) for engine in engines]

    free = shares()
    parts = [part for share in free for part in share.parts]
    assert sorted(row for part in parts for row in part) == list(range(12))
    assert all(row ^ 1 in part for part in parts for row in part)
    assert max(sum(map(len, share.parts)) for share in free) <= 12 / num_ranks + 2
    assert not any(share.idle_parts for share in free)
    counts = [len(share.parts) for share in free]
    assert {len(s.parts) + len(s.idle_parts) for s in shares(counts)} == {max(counts)}
