"""What an engine is given, and how it reaches into a policy and the other ranks."""

import torch

from tests import tiny
from tests.test_algorithms.reference import TablePolicy, table_batch
from thinkrl.engine.ddp import DDPEngine
from thinkrl.engine.ranks import Ranks
from thinkrl.registry import ALGORITHM_REGISTRY


def test_a_score_hook_runs_once_around_a_subclasss_own_score():
    class Shifted(TablePolicy):
        def score(self, batch, want=("logprobs",)):
            events.append("score")
            return super().score(batch, want)

    def hook(score):
        events.append("hook")
        return {name: 2 * column for name, column in score().items()}

    policy, events = Shifted(torch.ones(1, 2)), []
    policy.set_score_hook(hook)
    for _ in range(2):
        assert policy.score(table_batch(torch.ones(1, 2))).logprobs.tolist() == [[2, 2]]
    assert events == ["hook", "score"] * 2


def test_the_engine_gets_the_stated_and_the_trained_policies():
    class Distilling(ALGORITHM_REGISTRY["ppo"]):
        def setup(self):
            super().setup()
            self.teachers = [self.policy.frozen_copy()]

        def policies_to_shard(self):
            return [*super().policies_to_shard(), *self.teachers]

    def make_engine(trainables, config, policies):
        given.extend(policies)
        return DDPEngine(trainables, config, policies)

    given = []
    algorithm = Distilling(tiny.make_model(), kl_coef=0, make_engine=make_engine)
    assert given == [algorithm.policy, *algorithm.teachers, algorithm.critic]


def test_small_tensors_share_an_all_reduce_and_a_large_one_is_not_copied(monkeypatch):
    sent = []
    monkeypatch.setattr("torch.distributed.all_reduce", lambda t: sent.append(t.mul_(2)))
    small = [torch.arange(6.0).view(2, 3).T, torch.tensor(7.0)]
    tensors = [*small, torch.ones(7 * 2**20), torch.ones(2), torch.ones(3, dtype=torch.long)]
    expected = [2 * tensor for tensor in tensors]

    Ranks(count=2).all_reduce(tensors, "testing")

    torch.testing.assert_close(tensors, expected)
    assert [tensor.numel() for tensor in sent] == [7, 7 * 2**20, 2, 3]
    assert sent[1] is tensors[2]
