"""Every command uses the split that a run recorded, and measures what the run was trained for."""

import json
import shutil
from pathlib import Path

import pytest

import thinkrl
from tests.tiny import read_jsonl, write_jsonl
from thinkrl import InputError

ROWS = [{"question": f"{number}=", "answer": str(number)} for number in range(40)]
QUESTIONS = {row["question"] for row in ROWS}


def describe(model_dir):
    """One step that visits each of the 36 training rows."""
    return {
        "model": {"name": str(model_dir), "device": "cpu"},
        "algorithm": "grpo",
        "data": {"train": "rows.jsonl", "eval_rows": 4},
        "rewards": ["tests.tiny:share_of_digits"],
        "rollout": {"prompts_per_step": 36, "samples_per_prompt": 2, "max_new_tokens": 1},
        "train": {"steps": 1, "output_dir": "run"},
    }


@pytest.fixture(scope="module")
def trained(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_jsonl(Path("rows.jsonl"), ROWS)
        thinkrl.train(describe(model_dir), progress=False)
    return folder


@pytest.fixture
def unseen(trained, tmp_path, monkeypatch):
    """Works in a copy of the run, and gives the questions that its log shows no training on."""
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    questions = QUESTIONS - {line["prompt"] for line in read_jsonl(Path("run/samples.jsonl"))}
    assert len(questions) == 4
    return questions


def evaluated(config, overrides=(), out="out", **flags):
    thinkrl.evaluate(config, overrides, out=out, **flags)
    return {row["columns"]["question"] for row in read_jsonl(Path(out, "rows.jsonl"))}


@pytest.mark.parametrize("has_record", [True, False])
def test_no_override_brings_in_a_trained_row(unseen, model_dir, has_record):
    if not has_record:
        Path("run/split.json").unlink()
    changes = {"data.eval_rows": 30, "data.prompt_template": "a {question}"}
    assert evaluated("run", changes) == unseen
    assert evaluated(describe(model_dir), changes, "by_model", model="run/model") == unseen


def test_the_record_of_a_baseline_repeats_its_rows(unseen, model_dir):
    changes = {"data.columns.prompt": "answer"}
    first = thinkrl.evaluate("run", changes, out="first", model=model_dir)
    assert evaluated(first["settings"]) == unseen
    assert read_jsonl(Path("out/rows.jsonl")) == read_jsonl(Path("first/rows.jsonl"))


def test_rows_are_found_in_an_edited_file_or_refused(unseen):
    more = [{"question": f"{number}+0=", "answer": "0"} for number in range(60)]
    write_jsonl(Path("rows.jsonl"), more + [row | {"note": "new"} for row in reversed(ROWS)])
    assert evaluated("run") == unseen
    Path("run/split.json").rename("split.json")
    with pytest.raises(InputError, match="has changed since the run"):
        evaluated("run", out="derived")
    Path("split.json").rename("run/split.json")
    write_jsonl(Path("rows.jsonl"), more)
    with pytest.raises(InputError, match="None of the 4 rows"):
        evaluated("run", out="gone")


@pytest.mark.parametrize("has_record", [True, False])
def test_a_resume_keeps_the_split(unseen, has_record):
    if not has_record:
        Path("run/split.json").unlink()
    changes = {"train.steps": 2, "data.eval_rows": 2, "data.prompt_template": "a {question}"}
    thinkrl.train("run/config.yaml", changes, resume=True, progress=False)
    later = {x["prompt"] for x in read_jsonl(Path("run/samples.jsonl")) if x["step"] == 2}
    assert later == {f"a {question}" for question in QUESTIONS - unseen}
    assert evaluated("run", {"data.eval_rows": 30}) == unseen


def test_a_search_and_its_record_answer_the_same_rows(unseen):
    search = {"data.eval_rows": 30, "search": {"name": "cot", "samples": 1}}
    summary = thinkrl.reason("run", search, out="first")
    thinkrl.reason(summary["settings"], out="second")
    rows = read_jsonl(Path("first/rows.jsonl"))
    assert {row["prompt"] for row in rows} == unseen
    assert rows == read_jsonl(Path("second/rows.jsonl"))
    assert (summary["settings"]["model"]["name"], summary["accuracy_by"]) == ("run/model", ["math"])


def test_named_rows_are_all_evaluated_and_the_trained_ones_counted(unseen, caplog):
    summary = thinkrl.evaluate(
        "run", ["data.prompt_template=a {question}"], out="a", data="rows.jsonl"
    )
    assert (summary["rows"], summary["trained_rows"]) == (40, 36)
    assert "36 of these 40 prompts" in caplog.text
    assert thinkrl.evaluate("run", ["data.eval=rows.jsonl"], out="b")["rows"] == 40


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        (["config.yaml"], "lacks its config.yaml"),
        (["model/tokenizer.json"], "lacks its tokenizer.json"),
        (["model/model.safetensors"], "lacks its model.safetensors"),
        (["model/config.json"], "lacks its config.json"),
        (["model"], "thinkrl export"),
        (["model", "checkpoints", "metrics.jsonl"], "neither model/ nor a checkpoint"),
    ],
)
def test_a_run_that_has_lost_files_says_which(unseen, cli, lost, message):
    for path in (Path("run", name) for name in lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    commands = [("eval", "--config", "run"), ("generate", "--config", "run", "-p", "1=")]
    if "/" in lost[0]:
        commands.append(("export", "run", "--out", "out"))
    for command in commands:
        status, _, errors = cli(*command)
        assert (status, message in " ".join(errors.split())) == (2, True), errors


def test_a_run_without_its_log_still_stands_for_its_trained_model(unseen):
    Path("run/metrics.jsonl").unlink()
    assert thinkrl.evaluate("run", out="out")["settings"]["model"]["name"] == "run/model"


@pytest.mark.parametrize(
    ("algorithm", "peft"), [("sft", None), ("dpo", {"method": "lora"}), ("reward_model", None)]
)
def test_an_offline_run_is_measured_as_training_measured_it(config, cli, algorithm, peft):
    rows = [{"chosen": f"{n} = {n * 7}", "rejected": f"{n} = ab"} for n in range(40)]
    config = {
        "model": config["model"],
        "algorithm": {"name": algorithm, "learning_rate": 0.01},
        "peft": peft,
        "data": {"train": str(write_jsonl(Path("pairs.jsonl"), rows))},
        "train": {"steps": 2, "output_dir": "run", "save_every": None},
    }
    result = thinkrl.train(config, progress=False)
    before, after = result.eval_before["eval/loss"], result.eval_after["eval/loss"]
    assert after < before - 0.01

    thinkrl.evaluate("run", out="before", model=config["model"]["name"])
    status, output, errors = cli("eval", "--config", "run", "--out", "out", "--baseline", "before")

    assert status == 0, errors
    summary = json.loads(Path("out/summary.json").read_text())
    means = {f"eval/{name}": figure["mean"] for name, figure in summary["figures"].items()}
    assert means == pytest.approx(dict(result.eval_after), abs=1e-4)
    gain = summary["comparison"]["differences"]["loss"]["mean"]
    assert gain == pytest.approx(after - before, abs=1e-4)
    assert f"4 rows as {algorithm} measures them" in output
    assert thinkrl.evaluate(summary["settings"], out="again")["figures"] == summary["figures"]
