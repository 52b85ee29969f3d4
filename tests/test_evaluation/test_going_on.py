"""A stopped command leaves nothing under its output's name, and goes on where it was."""

import errno
import os
from pathlib import Path

import pytest

import thinkrl
from tests.tiny import read_jsonl, write_jsonl
from thinkrl import InputError, ThinkRLError
from thinkrl.evaluation import evaluate
from thinkrl.reasoning import reason
from thinkrl.rewards import score_rows as scoring
from thinkrl.rollouts import generate
from thinkrl.utils.output import PartialRows


@pytest.fixture
def commands(config, tmp_path, monkeypatch):
    """Each command as a function of its output, on five rows that it takes two at a time."""
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setattr(scoring, "_ROWS_AT_A_TIME", 2)
    monkeypatch.setattr(generate, "_TASKS_AT_A_TIME", 2)
    monkeypatch.setattr(evaluate, "_SAMPLES_AT_A_TIME", 8)
    monkeypatch.setattr(reason, "_PROBLEMS_AT_A_TIME", 2)
    rows = [{"prompt": f"{n}=", "completion": "a" * n} for n in range(5)]
    data = write_jsonl(tmp_path / "five.jsonl", rows)
    (tmp_path / "mine.py").write_text("def f(completion): return len(completion)")
    return {
        "score": lambda out: thinkrl.score(data, f"{tmp_path}/mine.py:f", out=out),
        "generate": lambda out: thinkrl.generate(config, data=data, samples=2, out=out),
        "eval": lambda out: thinkrl.evaluate(config, data=data, out=out),
        "reason": lambda out: thinkrl.reason(config, ["search.samples=1"], data=data, out=out),
    }


def rows_file(out):
    return Path(out, "rows.jsonl") if Path(out).is_dir() else Path(out)


def stop_in_the_second_part(command, monkeypatch):
    def add(self, rows, add=PartialRows.add):
        if self.count:
            with self.path.open("a") as file:
                file.write('{"half a li')
            raise KeyboardInterrupt
        add(self, rows)

    with monkeypatch.context() as patch:
        patch.setattr(PartialRows, "add", add)
        with pytest.raises(KeyboardInterrupt):
            command("broken")


@pytest.mark.parametrize("name", ["score", "generate", "eval", "reason"])
def test_it_goes_on_to_the_result_of_an_unbroken_call(commands, monkeypatch, name):
    whole = commands[name]("whole")
    stop_in_the_second_part(commands[name], monkeypatch)
    assert not rows_file("broken").exists()
    added = []

    def add(self, rows, add=PartialRows.add):
        added.extend(rows := list(rows))
        add(self, rows)

    monkeypatch.setattr(PartialRows, "add", add)

    assert commands[name]("broken") == whole
    assert len(added) == 3
    assert read_jsonl(rows_file("broken")) == read_jsonl(rows_file("whole"))
    assert not [path for path in Path().rglob("*") if path.suffix in (".partial", ".progress")]


def test_the_scores_of_two_versions_of_a_reward_are_not_mixed(commands, monkeypatch, tmp_path):
    stop_in_the_second_part(commands["score"], monkeypatch)
    (tmp_path / "mine.py").write_text("def f(completion): return 1")
    with pytest.raises(InputError, match=r"delete broken\.partial"):
        commands["score"]("broken")
    Path("broken.partial").unlink()
    assert len(commands["score"]("broken")) == 5


def full_disk(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("name", ["score", "generate", "eval"])
def test_a_failed_write_is_named(commands, monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        with pytest.raises(ThinkRLError, match=r"Could not write out.*disk is full"):
            commands[name]("out")
    assert not rows_file("out").exists()
    commands[name]("out")
    assert len(read_jsonl(rows_file("out"))) >= 5


def test_a_failed_export_is_named_and_leaves_nothing(commands, model_dir, monkeypatch):
    monkeypatch.setattr("thinkrl.models.loading.weight_files.save_file", full_disk)
    with pytest.raises(ThinkRLError, match=r"Could not write out.*disk is full"):
        thinkrl.export(model_dir, "out")
    assert not list(Path().iterdir())
