import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml

import thinkrl
from tests.tiny import read_jsonl, write_jsonl
from thinkrl.config.command_inputs import read_inputs

CUT_OFF, REFUSED = "Let me see", None
# Four replies to each prompt, whose gold answer is 7.
SCRIPTS = {
    "good": {
        "a": ["7", "8", "7.0", "9"],
        "b": ["8", "8", "7", CUT_OFF],
        "c": ["7", REFUSED, REFUSED, "7"],
        "unreadable": ["7"] * 4,
    },
    "bad": {prompt: ["1"] * 4 for prompt in ("a", "b", "c", "unreadable")},
}


@pytest.fixture
def served(tmp_path):
    """A config for a chat server that replies from `SCRIPTS`, and the requests that it got."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body)
            script = SCRIPTS.get(body["model"])
            text = script and script[body["messages"][-1]["content"]][(len(requests) - 1) % 4]
            reason = "length" if text == CUT_OFF else "stop"
            reply = {
                "choices": [{"message": {"content": text}, "finish_reason": reason}],
                "usage": {"prompt_tokens": 10, "completion_tokens": 3},
            }
            self.send_response(200 if text else 400 if script else 404)
            self.end_headers()
            self.wfile.write(json.dumps(reply if text else {"error": "no"}).encode())

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    rows = [{"q": q, "answer": "7"} for q in "abc"] + [{"q": "unreadable", "answer": ""}]
    url = f"http://127.0.0.1:{server.server_port}/v1"
    values = {
        "server": {"url": url, "model": "good", "max_concurrent": 1},
        "data": {"eval": str(write_jsonl(tmp_path / "q.jsonl", rows)), "prompt_template": "{q}"},
        "rollout": {"samples_per_prompt": 4, "temperature": 0.7, "max_new_tokens": 9},
    }
    yield write_config(tmp_path, values), requests
    server.shutdown()
    server.server_close()


def write_config(folder, values):
    (folder / "eval.yaml").write_text(yaml.safe_dump(values))
    return folder / "eval.yaml"


def summary_of(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def test_figures_of_a_server_leave_failures_out(cli, served):
    config, requests = served
    status, output, _ = cli("eval", "--config", config, "--out", "out")
    summary = summary_of("out")
    assert status == 0
    assert {name: (f["mean"], f["rows"]) for name, f in summary["figures"].items()} == {
        "accuracy": (pytest.approx((2 / 4 + 1 / 4 + 1) / 3), 3),
        "pass@1": (pytest.approx((2 / 4 + 1 / 4 + 1) / 3), 3),
        "pass@2": (pytest.approx((5 / 6 + 3 / 6 + 1) / 3), 3),
        "pass@4": (1, 2),
        "majority_vote": (pytest.approx(2 / 3), 3),
        "reward": (pytest.approx((2 / 4 + 1 / 4 + 1) / 3), 3),
        "tokens": (3, 4),
        "truncated": (1 / 16, 4),
        "unanswered": (pytest.approx(1 / 12), 3),
        "unscored": (6 / 16, 4),
    }
    assert (summary["prompt_tokens"], summary["completion_tokens"]) == (140, 42)
    assert "58.3%" in output
    rows = read_jsonl(Path("out/rows.jsonl"))
    assert [row["majority_answer"] for row in rows] == ["7", "8", "7", None]
    assert "answered 400" in rows[2]["samples"][1]["failures"]["server"]
    assert {(r["temperature"], r["max_tokens"]) for r in requests} == {(0.7, 9)}
    assert len({request["seed"] for request in requests}) == 16


def test_two_models_are_compared_on_the_same_rows_only(cli, served):
    config, requests = served
    cli("eval", "--config", config, "--out", "bad", "server.model=bad")
    status, output, _ = cli("eval", "--config", config, "--out", "good", "--baseline", "bad")
    assert status == 0
    # Gains of 1/4, 1/2 and 1, with a t of 4.303.
    assert "+58.3%  [-36.5%, +100.0%]" in output
    assert summary_of("good")["comparison"]["differences"]["accuracy"]["rows"] == 3
    requests.clear()
    for change in ("data.eval.limit=2", "data.prompt_template=Solve {q}"):
        status, _, errors = cli("eval", "--config", config, "--baseline", "bad", change)
        assert status == 2
        assert "needs the same data" in errors
    assert not requests


def test_a_server_without_the_model_stops_the_evaluation(cli, served):
    status, _, errors = cli("eval", "--config", served[0], "--out", "out", "server.model=other")
    assert status == 2
    assert "404" in errors
    assert not Path("out").exists()


@pytest.mark.parametrize("change", ["rollout.top_k=3", "data.chat_template_options.thinking=false"])
def test_settings_that_a_server_would_not_get_are_refused(cli, served, change):
    status, _, errors = cli("eval", "--config", served[0], change)
    assert status == 2
    assert "has no effect with a chat server" in errors


def test_no_score_at_all_is_an_error_that_keeps_the_answers(cli, served):
    status, _, errors = cli(
        "eval", "--config", served[0], "--out", "out", "rewards={name: length, limit: 5}"
    )
    assert status == 1
    assert "No completion got a score" in errors
    assert len(read_jsonl(Path("out/rows.jsonl"))) == 4


def test_a_run_is_evaluated_as_training_evaluated_it(cli, config):
    config["algorithm"]["learning_rate"] = 0.03
    result = thinkrl.train(config, progress=False)
    run = Path(config["train"]["output_dir"])
    assert result.eval_after["eval/reward"] != result.eval_before["eval/reward"]
    for number, (arguments, expected) in enumerate(
        [
            ([run], result.eval_after),
            ([run / "config.yaml"], result.eval_after),
            ([run, "--model", config["model"]["name"]], result.eval_before),
            ([write_config(Path(), config), "--model", run], result.eval_after),
        ]
    ):
        assert cli("eval", "--config", *arguments, "--out", number, "rollout.temperature=0")[0] == 0
        summary = summary_of(str(number))
        assert summary["figures"]["reward"]["mean"] == pytest.approx(expected["eval/reward"])
        assert summary["samples"] == summary["rows"]


def test_the_summary_holds_a_config_that_repeats_it(cli, config, tmp_path):
    config["train"]["seed"] = 3
    cli("eval", "--config", write_config(tmp_path, config), "--out", "first")
    again = write_config(tmp_path, summary_of("first")["settings"])
    cli("eval", "--config", again, "--out", "second")
    assert read_jsonl(Path("first/rows.jsonl")) == read_jsonl(Path("second/rows.jsonl"))
    assert "accuracy" not in summary_of("first")["figures"]


def test_the_record_holds_the_thinking_budget_and_a_baseline_without_it_is_told(
    config, tmp_path, caplog
):
    config["rollout"] = {"max_new_tokens": 48, "temperature": 0}
    config["data"]["eval_rows"] = 2
    thinkrl.evaluate(config, out=tmp_path / "free")
    budget = {"rollout.thinking_budget": 2}
    summary = thinkrl.evaluate(config, budget, out=tmp_path / "cut", baseline=tmp_path / "free")
    assert summary["settings"]["rollout"]["thinking_budget"] == 2
    assert "differs in rollout.thinking_budget" in caplog.text


def test_another_model_does_not_inherit_the_revision(config):
    config["model"]["revision"] = "v1"

    def revision(*overrides, **flags):
        return read_inputs(config, overrides, **flags)[0]["model"]["revision"]

    assert revision() == revision(model=config["model"]["name"]) == "v1"
    assert revision(model="other/model") is None
    assert revision("model.revision=v2", model="other/model") == "v2"


def test_a_named_data_set_is_not_cut_to_the_limit_of_training(cli, served, tmp_path):
    data = write_jsonl(tmp_path / "many.jsonl", [{"q": "a", "answer": "7"}] * 260)
    arguments = ["eval", "--config", served[0], "--data", data, "rollout.temperature=0"]
    cli(*arguments, "--out", "all")
    cli(*arguments, "--out", "some", "data.eval_rows=5")
    assert (summary_of("all")["rows"], summary_of("some")["rows"]) == (260, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "missing.jsonl"], "no file or folder"),
        (["--baseline", "nowhere"], "not a finished evaluation"),
        (["--out", "."], "is not empty"),
        (["rewards=[{name: math, column: gold}]"], "needs a column 'gold'"),
        (["rewards=[maths]"], "Did you mean 'math'"),
        (["rollout.temprature=1"], "Did you mean 'temperature'"),
        (["data.eval=null"], "--data"),
        (["model=null"], "--model"),
    ],
)
def test_faults_come_before_the_model_and_leave_nothing(
    cli, config, tmp_path, no_model_loading, arguments, message
):
    path = write_config(tmp_path, config)
    before = set(tmp_path.iterdir())
    status, _, errors = cli("eval", "--config", path, *arguments)
    assert status == 2
    assert message in errors
    assert set(tmp_path.iterdir()) == before


def test_each_row_is_judged_by_its_own_reward_whatever_the_others_do(cli, served, tmp_path):
    (tmp_path / "picky.py").write_text("def picky(completion):\n    return 1 / (completion != '8')")
    rewards = "[{name: math, only: {q: a}}, {name: exact_match, only: {q: b}}, picky.py:picky]"
    cli("eval", "--config", served[0], "--out", "out", "data.eval.limit=2", f"rewards={rewards}")
    assert summary_of("out")["figures"]["accuracy"]["mean"] == (2 / 4 + 1 / 4) / 2


def test_accuracy_is_that_of_the_gold_and_each_reward_has_its_own_rows(cli, served):
    rewards = "[{name: regex, pattern: '8', only: {q: b}}, {name: exact_match, only: {q: b}}]"
    arguments = ("--config", served[0], "data.eval.limit=2", f"rewards={rewards}")
    _, output, _ = cli("eval", *arguments, "--out", "out")
    summary = summary_of("out")
    assert (summary["accuracy_by"], summary["figures"]["accuracy"]["mean"]) == (
        ["exact_match"],
        1 / 4,
    )
    regex = summary["rewards"]["regex"]
    assert (regex["accuracy"]["mean"], regex["accuracy"]["rows"]) == (2 / 4, 1)
    assert regex["unscored"]["mean"] == summary["figures"]["unscored"]["mean"] == 0
    for text in ("by exact_match", "Reward 'regex'", "No reward applies to 1 of the rows"):
        assert text in output


def test_of_rewards_that_are_alike_none_gives_the_accuracy(cli, served):
    rewards = "rewards=[{name: regex, pattern: '8'}, {name: regex, pattern: '7', label: seven}]"
    arguments = ("eval", "--config", served[0], "data.eval.limit=1", rewards)
    cli(*arguments, "--out", "alike")
    cli(*arguments, "rewards.1.weight=2", "--out", "weighted")
    assert "accuracy" not in summary_of("alike")["figures"]
    assert summary_of("alike")["rewards"]["seven"]["accuracy"]["mean"] == 2 / 4
    assert summary_of("weighted")["accuracy_by"] == ["seven"]
