"""Faults in the way from rows to tokens, and from a config to what it asks for."""

import math
from collections import Counter

import pytest

import thinkrl
from tests import tiny
from thinkrl.algorithms.grpo import GRPO
from thinkrl.data.batch import Batch
from thinkrl.data.config import DataConfig
from thinkrl.data.examples import PairRenderer
from thinkrl.data.records import Row
from thinkrl.registry import ALGORITHM_REGISTRY

ENDS_IN_EOS = tiny.CHAT_TEMPLATE.replace("<end>", "<eos>")


def turn(role, content):
    return [{"role": role, "content": content}]


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize(
    "pair",
    [
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {
            "prompt": turn("user", "a"),
            "chosen": turn("assistant", "b"),
            "rejected": turn("assistant", "c"),
        },
    ],
)
def test_each_answer_of_a_pair_ends_in_exactly_one_eos(pair, chat):
    tokenizer = tiny.make_tokenizer(chat_template=ENDS_IN_EOS)
    example = PairRenderer(tokenizer, DataConfig(chat=chat), 64)(Row(pair, "row 1"))
    answers = [tokenizer.decode(trace.completion_ids) for trace in example.traces]
    assert answers == ["b<eos>", "c<eos>"]
    assert all(trace.token_ids[-1] == tiny.EOS for trace in example.traces)


def test_a_short_answer_survives_beside_one_that_is_cut():
    tokenizer = tiny.make_tokenizer()
    render = PairRenderer(tokenizer, DataConfig(chat=False, overlong="truncate"), 32)
    example = render(Row({"prompt": "a", "chosen": "bb", "rejected": "c" * 97}, "row 1"))
    batch = Batch.from_examples([example])
    assert batch["attention_mask"].sum(1).tolist() == [5, 32]
    assert batch["loss_mask"].sum(1).tolist() == [3, 30]

    metrics = ALGORITHM_REGISTRY["dpo"](tiny.make_model()).training_step(batch)

    assert metrics["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert all(map(math.isfinite, metrics.values()))


CALLS = Counter()
HOOKS = ("setup", "keeps", "annotate", "minibatches", "weigh", "loss", "after_update", "outputs")


def recording(name):
    def hook(self, *arguments):
        CALLS[name] += 1
        return getattr(GRPO, name)(self, *arguments)

    return hook


Recorder = type("Recorder", (GRPO,), {name: recording(name) for name in HOOKS})


def test_the_trainer_bypasses_none_of_a_users_hooks(config):
    CALLS.clear()
    config["algorithm"]["name"] = f"{__name__}:Recorder"
    thinkrl.train(config, {"train.steps": 2}, progress=False)
    assert set(CALLS) == set(HOOKS)
    assert (CALLS["keeps"], CALLS["annotate"], CALLS["after_update"]) == (6, 2, 2)
