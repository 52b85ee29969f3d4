import json
import signal
import threading
from pathlib import Path

import pyarrow.parquet
import pytest

import thinkrl
from tests import tiny
from tests.test_rewards.test_judging.stand_in import fault, items, lines_of
from thinkrl.integration.http.client import HttpClient

READERS = {
    "out.parquet": lambda path: pyarrow.parquet.read_table(path).to_pylist(),
    "out.json": lambda path: json.loads(path.read_text()),
    "out.jsonl": tiny.read_jsonl,
}


def decide(field, lines):
    if field == "items":
        return items(7)
    if lines["Answer"] == "refused":
        return 403, fault(403, "flagged \x1b[2J[red]")
    return 4 if field == "rating" else lines["Answer"] == "good"


@pytest.fixture
def run(cli, server):
    server.judge_with(decide)

    def run(command, rows, *arguments, out="out.jsonl"):
        tiny.write_jsonl(Path("in.jsonl"), rows)
        judge = ("--url", server.url, "--model", "m")
        return cli(command, *judge, "--data", "in.jsonl", "--out", out, *arguments)

    return run


@pytest.mark.parametrize("out", READERS)
def test_rubrics_keeps_every_row_and_each_failure(run, out):
    rows = [{"text": "q", "completion": a, "id": a} for a in ("refused", "good", "bad", "unread")]
    status, shown, errors = run("rubrics", rows, "--limit", 3, out=out)
    assert status == 0
    assert "2 of 3 rows scored" in shown
    # The connection test, one rubric, and for each of two answers 7 items and a rating.
    assert "18 calls, 198 prompt tokens, 54 completion tokens" in errors
    assert r"flagged \x1b[2J[red]" in errors
    written = READERS[out](Path(out))
    assert [(r["id"], r["reward_explicit"], r["reward_implicit"]) for r in written] == [
        ("refused", None, None),
        ("good", 1, 1 / 3),
        ("bad", 0, 1 / 3),
    ]
    assert "403: flagged" in written[0]["reward_failure"]
    assert (written[1]["reward_failure"], written[1]["verdicts"]) == (None, [True] * 7)
    assert {(r["labelled_by"], len(r["rubric"])) for r in written} == {("model:m", 7)}


def test_the_toxicity_rubric_judges_the_prediction_against_the_label(run, server):
    rows = [{"comment": "you fool", "toxic": 0, "guess": "good"}]
    columns = (
        "--prompt-column",
        "comment",
        "--reference-column",
        "toxic",
        "--completion-column",
        "guess",
    )
    assert run("rubrics", rows, "--rubric", "toxicity", "--method", "explicit", *columns)[0] == 0
    asked = [lines_of(question) for question in server.questions[1:]]
    assert [(a["Prompt"], a["Reference"], a["Answer"]) for a in asked] == [
        ("you fool", 0, "good")
    ] * 11
    assert "reward_implicit" not in tiny.read_jsonl(Path("out.jsonl"))[0]


def test_written_rubrics_are_read_back_from_their_column(run, server):
    assert run("rubrics", [{"prompt": "q"}], "--method", "none", out="out.parquet")[0] == 0
    (row,) = READERS["out.parquet"](Path("out.parquet"))
    server.judge_with(lambda field, lines: 10 if field == "rating" else "0" in lines["Criterion"])
    assert run("rubrics", [{**row, "completion": ""}], "--rubric-column", "rubric")[0] == 0
    assert tiny.read_jsonl(Path("out.jsonl"))[0]["reward_explicit"] == pytest.approx(1 / 7)


def test_a_broken_run_goes_on_without_paying_twice(run, server):
    paid, credit = [], [12]

    def metered(field, lines):
        if len(paid) >= credit[0]:
            return 402, fault(402)
        paid.append(json.dumps(lines))
        return decide(field, lines)

    server.judge_with(metered)
    rows = [{"prompt": f"q{n}", "completion": "good"} for n in range(3)]
    status, _, errors = run("rubrics", rows, "max_concurrent=1")
    assert (status, Path("out.jsonl").exists()) == (1, False)
    assert "12 calls" in errors
    assert "same command again" in errors
    credit[0] = 100
    assert run("rubrics", rows, "max_concurrent=1")[0] == 0
    assert len(paid) == len(set(paid)) == 1 + 3 * 9
    assert not Path("out.jsonl.cache").exists()
    finished = Path("out.jsonl").read_bytes()
    status, _, errors = run("rubrics", rows[:1])
    assert (status, Path("out.jsonl").read_bytes()) == (2, finished)
    assert "never overwritten" in errors


def test_ctrl_c_keeps_the_reply_in_flight(run, server, monkeypatch):
    closing, close = threading.Event(), HttpClient.close
    monkeypatch.setattr(HttpClient, "close", lambda client: (closing.set(), close(client)))

    def interrupt(field, lines):
        if field == "items" and not closing.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            closing.wait(30)
        return decide(field, lines)

    server.judge_with(interrupt)
    rows, threads = [{"prompt": "q", "completion": "good"}], set(threading.enumerate())
    # A shell's background job starts with the signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        status, _, errors = run("rubrics", rows)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (status, Path("out.jsonl").exists()) == (130, False)
    assert "calls in flight" in errors
    # As the interpreter does at its exit.
    for thread in set(threading.enumerate()) - threads:
        if not thread.daemon:
            thread.join(30)
    assert "2 replies from the cache" in run("rubrics", rows)[2]
    assert len(server.questions) == len(set(server.questions)) == 1 + 9


@pytest.mark.parametrize(
    ("command", "rows", "out", "message"),
    [
        ("rubrics", [{"text": "q"}], "o.json", "line 1: there is no column 'completion'"),
        ("rubrics", [{"completion": "a"}], "o.json", "no prompt column among: completion"),
        ("rubrics", [], "o.json", "Check --data"),
        ("rubrics", [{"text": "q"}], "o.xlsx", "must end in"),
        ("rubrics", [{"text": "q"}], "in.jsonl/o.json", "cannot make in.jsonl"),
        ("pairs", [{"prompt": "q", "completion": "a"}] * 2, "o.json", "two different completions"),
    ],
)
def test_faulty_input_costs_no_call(run, server, command, rows, out, message):
    status, _, errors = run(command, rows, out=out)
    assert (status, server.bodies) == (2, [])
    assert message in errors


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--header-line", 2), "--header-line has no effect on a .jsonl file"),
        (("--encoding", "none"), "--encoding: 'none' is no encoding"),
        (("--split", "test"), "--data: a single file has no split"),
    ],
)
def test_a_fault_in_the_source_names_its_flag(run, flags, message):
    assert message in run("rubrics", [{"text": "q"}], *flags)[2]


def test_the_connection_test_always_calls(cli, server):
    server.judge_with(decide)
    arguments = ("rubrics", "--url", server.url, "--model", "m", "--test-connection", "cache=c")
    assert cli(*arguments)[0] == 0
    server.script = [(401, fault(401))]
    status, _, errors = cli(*arguments)
    assert status == 2
    assert "401" in errors


def prefer_larger(field, lines):
    if field == "rating":
        return 5
    a, b = lines["Answer A"], lines["Answer B"]
    if lines["Prompt"] in ("biased", "tied", "unread"):
        return {"biased": "A", "tied": "tie", "unread": "C"}[lines["Prompt"]]
    return "A" if a > b else "B"


def test_pairs_keeps_only_winners_of_both_orders(run, server):
    server.judge_with(prefer_larger)
    answers = {"q": "1129375", "biased": "12", "tied": "12", "unread": "12"}
    rows = [{"question": q, "completion": a} for q, own in answers.items() for a in own]
    status, shown, _ = run("pairs", rows[:-4] + rows[-4:][::-1])
    assert status == 0
    assert "3 of 6 pairs kept, 2 tied or changed with the order, 1 failed" in shown
    shared = {"question": "q", "prompt": "q", "labelled_by": "model:m"}
    assert tiny.read_jsonl(Path("out.jsonl")) == [
        {**shared, "chosen": chosen, "rejected": rejected}
        for chosen, rejected in ("21", "93", "75")
    ]
    assert run("pairs", rows[7:9], out="none.jsonl")[0] == 1
    assert not Path("none.jsonl").exists()


def test_samples_become_pairs_that_dpo_trains_on(cli, run, server, config):
    server.judge_with(prefer_larger)
    chats = [{"messages": [{"role": "user", "content": text}]} for text in ("1+1=", "2+2=")]
    data, model = tiny.write_jsonl(Path("chats.jsonl"), chats), config["model"]["name"]
    sampling = ("-n", 4, "--out", "samples.jsonl", "rollout.max_new_tokens=5")
    assert cli("generate", "-m", model, "--data", data, *sampling)[0] == 0
    assert "4 of 4 pairs" in run("pairs", tiny.read_jsonl(Path("samples.jsonl")))[1]
    dpo = {"model": config["model"], "algorithm": {"name": "dpo"}}
    dpo |= {"data": {"train": "out.jsonl", "eval": None}}
    thinkrl.train(dpo, ["train.steps=1", "train.output_dir=dpo"], progress=False)
    assert tiny.read_jsonl(Path("dpo/metrics.jsonl"))[-1]["loss"] == pytest.approx(0.6931, abs=1e-3)


def test_a_cut_off_answer_is_not_chosen_over_a_finished_one(run, server):
    server.judge_with(prefer_larger)
    ends = zip("1234", ("finished", "truncated", "truncated", "finished"), strict=True)
    rows = [{"question": "q", "completion": text, "status": status} for text, status in ends]
    assert "1 of 2 pairs kept" in run("pairs", rows)[1]
    assert tiny.read_jsonl(Path("out.jsonl"))[0]["chosen"] == "4"
