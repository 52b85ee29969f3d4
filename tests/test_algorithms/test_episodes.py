"""An episode whose turns lie in several rows counts as it would in one."""

import random

import pytest
import torch

from tests import tiny
from thinkrl.data import Batch, Episode, Row, Task, Trace
from thinkrl.registry import ALGORITHM_REGISTRY

TASK = Task(Row({}, "row 1"), (), (4, 5))


def groups(is_forked):
    """Episodes of one to three turns. A fork trains the same tokens after the same ones."""
    rng = random.Random(0)

    def episode(num_turns):
        token_ids, turn_of_token = [4, 5], [0, 0]
        for turn in range(1, num_turns + 1):
            own = [rng.randrange(4, tiny.VOCAB_SIZE) for _ in range(rng.randint(1, 4))]
            token_ids += [6, *own]
            turn_of_token += [0] + [turn] * len(own)
        logprobs = [-4 + rng.random() / 4 for _ in token_ids]
        traces = []
        for turns in [[t] for t in range(1, num_turns + 1)] if is_forked else [range(1, 4)]:
            end = 1 + max(t for t, turn in enumerate(turn_of_token) if turn in turns)
            mask = tuple(turn in turns for turn in turn_of_token[:end])
            traces.append(Trace(tuple(token_ids[:end]), mask, tuple(logprobs[:end])))
        return Episode(TASK, (), tuple(traces), reward=rng.random())

    return [[episode(num_turns) for num_turns in (3, 1, 2)] for _ in range(2)]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("grpo", {"kl_coef": 0.1}),
        ("dr_grpo", {}),
        ("dapo", {"overlong_buffer": 0.9}),
        ("gspo", {"minibatches": 4, "epochs": 2, "clip_low": 0.02, "clip_high": 0.02}),
        ("rloo", {"mismatch_correction": "sequence_truncate"}),
        ("reinforce", {}),
        ("reinforce_pp", {"gamma": 0.9, "kl_target": 0.01, "kl_horizon": 20}),
        ("ppo", {"gamma": 0.9, "gae_lambda": 0.8, "critic_learning_rate": 1e-2}),
        ("vapo", {"gae_alpha": 0.5, "critic_warmup_steps": 0}),
    ],
)
def test_forks_change_no_update(name, settings):
    weights = []
    for is_forked in (False, True):
        model = tiny.make_model(initializer_range=0.05)
        start = tiny.flat_weights(model)
        options = {"learning_rate": 1e-2, "adam_eps": 1e-2, "max_tokens_per_microbatch": 8}
        algorithm = ALGORITHM_REGISTRY[name](model, **options, **settings)
        batch = Batch.from_groups(groups(is_forked), max_new_tokens=12)
        assert batch.num_rows == (12 if is_forked else 6)
        for _ in range(2):
            algorithm.learn(batch)
        weights.append(tiny.flat_weights(model) - start)
    torch.testing.assert_close(*weights, atol=2e-5, rtol=0)
    tiny.assert_same_direction(*weights, 1e-3)
