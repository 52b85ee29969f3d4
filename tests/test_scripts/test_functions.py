"""Each command's job, called from Python with dicts, text paths and the user's own objects."""

import json
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import thinkrl
from tests import tiny
from tests.test_rewards.test_judging.stand_in import StandIn
from thinkrl.reasoning import Problem


def test_a_run_is_evaluated_sampled_scored_exported_and_reported(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained = thinkrl.train(config, {"train.steps": 1}, progress=False)
    greedy = {"rollout.temperature": 0}

    summary = thinkrl.evaluate("run", greedy, out="eval")
    assert summary == json.loads(Path("eval/summary.json").read_text())
    assert summary["figures"]["reward"]["mean"] == pytest.approx(trained.eval_after["eval/reward"])

    answers = thinkrl.generate("run", prompts=["1+1=", "2+2="], samples=2, out="answers.jsonl")
    written = [(row["prompt"], row["completion"]) for row in tiny.read_jsonl(Path("answers.jsonl"))]
    assert written == list(
        zip(["1+1="] * 2 + ["2+2="] * 2, [a.completion for a in answers], strict=True)
    )

    scores = thinkrl.score("answers.jsonl", lambda completion: len(completion), out="scored.jsonl")
    assert scores == [{"reward": len(answer.completion)} for answer in answers]

    assert thinkrl.export("run", "plain").from_trained == 0
    assert AutoModelForCausalLM.from_pretrained("plain").num_parameters() > 0

    assert thinkrl.report("run") == Path("run/report.html")
    assert "thinkrl report" in thinkrl.report("run", out="page.html").read_text()


def test_generate_takes_a_config_object_and_one_prompt(config):
    loaded = thinkrl.load_config(config)
    (answer,) = thinkrl.generate(loaded, prompts="1+1=")
    assert answer.task.row.columns["prompt"] == "1+1="
    with pytest.raises(thinkrl.InputError, match="1 or more"):
        thinkrl.generate(loaded, prompts="1+1=", samples=0)


class AnyAnswer(Problem):
    def __init__(self, says):
        self.says = says

    def answer(self, task, steps):
        return self.says

    def is_correct(self, task, steps):
        return True


def test_a_problem_may_be_a_class(config, tmp_path):
    config["problem"] = {"name": AnyAnswer, "says": "42"}

    summary = thinkrl.reason(config, out=str(tmp_path / "search"), prompts=["1+1="])
    counts = thinkrl.label_steps(config, {"data.train.limit": 2}, out=tmp_path / "labels.jsonl")

    assert (summary["lines"][0]["prompt"], summary["lines"][0]["correct"]) == ("1+1=", True)
    stored = json.loads((tmp_path / "search/summary.json").read_text())["settings"]["problem"]
    assert stored == {"name": f"{__name__}:AnyAnswer", "says": "42"}
    assert counts["problems"] == 2
    assert counts["rows"] == len(tiny.read_jsonl(tmp_path / "labels.jsonl"))


@pytest.fixture
def judge():
    """Rates every answer 10, and prefers the larger of two."""
    server = StandIn()
    server.judge_with(
        lambda field, lines: (
            10 if field == "rating" else "AB"[lines["Answer A"] < lines["Answer B"]]
        )
    )
    yield {"model": "m", "url": server.url}
    server.shutdown()
    server.server_close()


def test_a_judge_rates_and_pairs_rows(judge, tmp_path, caplog):
    caplog.set_level("INFO", "thinkrl")
    data = tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "q", "completion": a} for a in "12"])
    rated, paired = tmp_path / "rated.jsonl", tmp_path / "pairs.jsonl"

    counts = thinkrl.rubrics(data, judge | {"rubric": "general"}, out=rated, method="implicit")
    assert counts == {"rows": 2, "failed": 0}
    assert [row["reward_implicit"] for row in tiny.read_jsonl(rated)] == [1, 1]

    caplog.clear()
    counts = thinkrl.pairs({"path": data}, judge, out=str(paired))
    assert counts == {"pairs": 1, "kept": 1, "tied": 0, "failed": 0}
    assert tiny.read_jsonl(paired)[0]["chosen"] == "2"
    assert "3 calls" in caplog.text
    with pytest.raises(thinkrl.InputError, match="Did you mean 'implicit'"):
        thinkrl.rubrics(data, judge, out=tmp_path / "other.jsonl", method="implict")
