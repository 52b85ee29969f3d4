"""Every release must be able to use a run folder that the first one wrote."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import thinkrl
from tests import tiny
from tests.test_release.stored_run import STORED


@pytest.fixture(autouse=True)
def copy(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("unbroken"))


def weights(folder):
    tensors = load_file(Path(folder, "model.safetensors"))
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def assert_holds(log, expected_log):
    """Later releases may log more, and other CPUs round differently."""
    expected = tiny.without_times(tiny.read_jsonl(expected_log))
    for line, wanted in zip(tiny.read_jsonl(log), expected, strict=True):
        for name, value in wanted.items():
            close = pytest.approx(value, rel=1e-3, abs=1e-4) if isinstance(value, float) else value
            assert line[name] == close, (line["step"], name)


@pytest.mark.parametrize("was_killed", [False, True])
def test_it_resumes_to_the_result_of_the_unbroken_run(cli, caplog, was_killed):
    if was_killed:
        shutil.rmtree("run/model")
        shutil.rmtree("run/critic")

    status, _, errors = cli("train", "--config", "run/config.yaml", "--resume", "train.steps=4")

    assert status == 0, errors
    (warning,) = (record.message for record in caplog.records if record.levelno >= logging.WARNING)
    assert "train.steps was 2 and is now 4" in warning
    # With their times, so these steps were not run again.
    assert Path("run/metrics.jsonl").read_text().startswith(stored_text("run/metrics.jsonl"))
    for log in ("metrics.jsonl", "samples.jsonl", "eval_samples.jsonl"):
        assert_holds(Path("run", log), STORED / "unbroken" / log)
    for part in ("model", "critic"):
        before, expected = weights(STORED / "run" / part), weights(STORED / "unbroken" / part)
        tiny.assert_same_direction(weights(f"run/{part}") - before, expected - before, 1e-3)


def stored_text(name):
    return (STORED / name).read_text(encoding="utf-8")


def test_it_is_reported_on(cli):
    status, _, errors = cli("report", "run")

    assert status == 0, errors
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert all(line["prompt"] in page for line in tiny.read_jsonl(Path("run/samples.jsonl")))


def test_it_is_evaluated_as_it_was_in_training_and_in_the_stored_evaluation(cli):
    folders = ("--config", "run", "--baseline", "evaluation", "--out", "out")

    status, _, errors = cli("eval", *folders, "rollout.temperature=0")

    assert status == 0, errors
    answers = [row["samples"][0]["completion"] for row in tiny.read_jsonl(Path("out/rows.jsonl"))]
    logged = tiny.read_jsonl(STORED / "run/eval_samples.jsonl")
    assert answers == [line["completion"] for line in logged if line["step"] == 2]
    summary = json.loads(Path("out/summary.json").read_text())
    reward = tiny.read_jsonl(STORED / "run/metrics.jsonl")[-1]["eval/reward"]
    assert 0 < reward < 1
    assert summary["figures"]["reward"]["mean"] == pytest.approx(reward)
    assert summary["comparison"]["differences"]["reward"]["mean"] == 0


@pytest.mark.parametrize("source", ["run", "run/checkpoints/step-000002"])
def test_it_is_exported(cli, source):
    status, _, errors = cli("export", source, "--out", "out")

    assert status == 0, errors
    exported, trained = map(AutoModelForCausalLM.from_pretrained, ("out", STORED / "run/model"))
    assert torch.equal(tiny.flat_weights(exported), tiny.flat_weights(trained))
    assert AutoTokenizer.from_pretrained("out").encode("1+2") == [tiny.BOS, 5, 14, 6]


def test_its_unfinished_step_labels_are_resumed(tmp_path, monkeypatch):
    """The two files are those of release 0.1.0, stopped after two of four problems."""
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(
        Path("sums.jsonl"), [{"prompt": f"{n}+1=", "answer": str(n + 1)} for n in range(4)]
    )
    config = {
        "model": {"name": "start", "device": "cpu"},
        "data": {"train": "sums.jsonl", "eval": None},
        "rollout": {"max_new_tokens": 4},
        "labelling": {"solutions": 1, "rollouts": 2},
    }
    row = {"prompt": "0+1=", "steps": ["7l-"], "labels": [0.0]}
    row |= {"labelled_by": "model:start", "method": "monte_carlo"}
    tally = {"problems": 2, "rows": 1, "labels": 1, "rollouts": 2, "tokens": 5, "size": 109}
    progress = {"format_version": 1, "fingerprint": 3459314142001371638, "tally": tally}
    Path("labels.jsonl.progress").write_text(json.dumps(progress))
    partial = Path("labels.jsonl.partial")

    partial.write_text(json.dumps(row)[:50])
    with pytest.raises(thinkrl.InputError, match="has lost some rows"):
        thinkrl.label_steps(config, out="labels.jsonl")
    # The second row was written, but not yet counted.
    tiny.write_jsonl(partial, [row, row])
    counts = thinkrl.label_steps(config, out="labels.jsonl")

    assert counts == {"problems": 4, "rows": 1, "labels": 1, "rollouts": 4, "tokens": 10}
    assert tiny.read_jsonl(Path("labels.jsonl")) == [row]
