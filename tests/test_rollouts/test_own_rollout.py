"""A rollout that `rollout.method` names."""

import logging

import pytest

import thinkrl
from tests import tiny
from thinkrl import InputError
from thinkrl.registry import ROLLOUT_REGISTRY
from thinkrl.rollouts import Rollout

SOURCE = """
from dataclasses import replace
from thinkrl.rollouts import Rollout
from thinkrl.sampling import Request

class Signed(Rollout):
    def __init__(self, renderer, *, mark="?"):
        super().__init__(renderer)
        self.mark = mark

    def __call__(self, tasks, sampler, params, seeds):
        return [
            [self.one(task, sampler, params, seed) for seed in own]
            for task, own in zip(tasks, seeds)
        ]

    def one(self, task, sampler, params, seed):
        (trace,) = sampler.sample([Request(task.prompt_ids, params, seed)])
        episode = self.episode(task, trace, params)
        turn = {"role": "assistant", "content": self.mark + episode.completion}
        return replace(episode, messages=(*task.messages, turn))
"""


@pytest.fixture
def signed(config, tmp_path):
    (path := tmp_path / "signed.py").write_text(SOURCE)
    config["rollout"] |= {"method": {"name": f"{path}:Signed", "mark": "signed:"}}
    config["rollout"]["max_new_tokens"] = 2
    config["train"]["steps"], config["data"]["eval_rows"] = 2, 2
    return config


@pytest.mark.parametrize("command", ["train", "check", "evaluate"])
def test_each_command_scores_its_episodes(signed, command, tmp_path):
    seen = []

    def notes(completion):
        seen.append(completion)
        return tiny.share_of_digits(completion=completion)

    options = {"out": tmp_path / "eval"} if command == "evaluate" else {}
    getattr(thinkrl, command)({**signed, "rewards": [notes]}, **options)
    assert sum(text.startswith("signed:") for text in seen) >= 8


def test_generate_uses_it_and_an_override_reaches_the_options_of_a_bare_name(signed):
    signed["rollout"]["method"] = signed["rollout"]["method"]["name"]
    (episode,) = thinkrl.generate(signed, ["rollout.method.mark=x"], prompts=["1+1="])
    assert episode.completion.startswith("x")


def test_a_resume_names_its_changed_code(signed, tmp_path, caplog):
    thinkrl.train(signed, progress=False)
    (tmp_path / "signed.py").write_text(f"{SOURCE}\nCHANGED = True\n")
    with caplog.at_level(logging.WARNING):
        thinkrl.train(signed, {"train.steps": 3}, resume=True, progress=False)
    assert "the code of rollout.method (signed.py)" in caplog.text


def test_a_baseline_that_had_one_differs(signed, tmp_path, caplog):
    thinkrl.evaluate(signed, out=tmp_path / "a")
    thinkrl.evaluate(signed, ["rollout.method=null"], out=tmp_path / "b", baseline=tmp_path / "a")
    assert "differs in rollout.method" in caplog.text


def test_a_registered_name_samples_what_the_default_does(config, monkeypatch):
    list(ROLLOUT_REGISTRY)
    monkeypatch.setattr(ROLLOUT_REGISTRY, "_entries", dict(ROLLOUT_REGISTRY._entries))
    ROLLOUT_REGISTRY.register("mine")(ROLLOUT_REGISTRY["single_turn"])
    first, second = (
        thinkrl.generate(config, {"rollout.method": name}, prompts=["1+1="], samples=3)
        for name in (None, "mine")
    )
    assert first == second


class Returns(Rollout):
    def __init__(self, renderer, *, value):
        super().__init__(renderer)
        self.value = value

    def __call__(self, tasks, sampler, params, seeds):
        return self.value


@pytest.mark.parametrize(
    ("rollout", "message"),
    [
        ({"method": "single_trun"}, "no rollout named 'single_trun'.*single_turn"),
        ({"method": "tests.tiny:make_model"}, r"not a subclass of thinkrl\.rollouts\.Rollout"),
        ({"method": {"name": Returns, "valu": 1}}, "no option 'valu'.*value"),
        ({"method": {"name": Returns, "value": [["text"]]}}, "must return lists of episodes"),
        ({"method": {"name": Returns, "value": [[]]}}, r"groups of \[0\] episodes for \[1\] seeds"),
        ({"method": "tree"}, "set tree_width and remove method"),
        ({"method": Returns, "environment": "calculator"}, "'environment' has no effect"),
    ],
)
def test_a_fault_is_named(config, rollout, message):
    with pytest.raises(InputError, match=message):
        thinkrl.generate({**config, "rollout": config["rollout"] | rollout}, prompts=["1+1="])


def test_a_search_and_a_chat_server_refuse_it(signed, tmp_path):
    with pytest.raises(InputError, match="'method' has no effect in a search"):
        thinkrl.reason(signed, out=tmp_path / "a")
    server = {"url": "http://127.0.0.1:1", "model": "m"}
    with pytest.raises(InputError, match="'method' has no effect with a chat server"):
        thinkrl.evaluate({**signed, "server": server}, out=tmp_path / "b")
