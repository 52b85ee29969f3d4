"""Inputs that change behind a run's back, and run folders that are copied or lose files."""

import json
import logging
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import thinkrl
from tests import tiny
from thinkrl import InputError
from thinkrl.data.config import DataConfig
from thinkrl.data.loader import RowLoader
from thinkrl.data.records import Row
from thinkrl.data.splits import Splits
from thinkrl.models.loading import fingerprint
from thinkrl.training.fingerprints.code import code_fingerprints
from thinkrl.training.fingerprints.rows import data_fingerprints

ROWS = [{"prompt": f"{a}+1=", "answer": str(a + 1), "tests": [a]} for a in range(10)]
REWARD = """\
def reward(completion):
    from fingerprinted_helper import SCALE
    return SCALE * len(set(completion))
"""
TOOL = '''\
def look() -> str:
    """Look around."""
    return "sea"
'''


@pytest.fixture
def config(model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_dir, "base")
    tiny.write_jsonl(Path("rows.jsonl"), ROWS)
    Path("mine.py").write_text(REWARD)
    Path("fingerprinted_helper.py").write_text("SCALE = 1\n")
    return {
        "model": {"name": "base", "device": "cpu"},
        "algorithm": {"name": "grpo", "learning_rate": 3e-3},
        "data": {"train": "rows.jsonl"},
        "rewards": ["mine.py:reward"],
        "rollout": {"prompts_per_step": 1, "samples_per_prompt": 2, "max_new_tokens": 2},
        "train": {"steps": 1, "output_dir": "run", "save_every": 1},
    }


def train(config, *overrides, resume=False):
    return thinkrl.train(config, overrides, resume=resume, progress=False)


def warned(caplog):
    said = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    caplog.clear()
    return "\n".join(said)


def nudge_one_weight(file):
    tensors = load_file(file)
    tensors[max(tensors)].view(-1)[3] += 1e-3
    save_file(tensors, file, {"format": "pt"})


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_nothing_builds_on_another_base_but_the_base_may_move(config):
    config["peft"] = {"r": 2}
    train(config)
    shutil.copytree("base", "moved")
    nudge_one_weight("base/model.safetensors")
    before = contents("run")

    for use in (
        partial(train, config, "train.steps=2", resume=True),
        partial(train, config, "model.name=run/model", "train.output_dir=next"),
        partial(thinkrl.generate, "run", prompts=["1"]),
        partial(thinkrl.evaluate, "run", out="scores"),
        partial(thinkrl.export, "run", "out"),
        partial(thinkrl.export, "run/checkpoints/step-000001", "out"),
    ):
        with pytest.raises(InputError, match=r"weights of '.*base' are not those"):
            use()

    assert contents("run") == before
    assert train(config, "model.name=moved", "train.steps=2", resume=True).metrics[-1]["step"] == 2
    assert thinkrl.generate("run", prompts=["1"])
    train(config, "model.name=run/model", "train.output_dir=next")
    nudge_one_weight("run/model/adapter_model.safetensors")
    with pytest.raises(InputError, match="weights of 'run/model' are not those"):
        train(config, "model.name=run/model", "train.output_dir=next", resume=True)


def test_a_fingerprint_ignores_sharding_and_samples_every_tensor(tmp_path, monkeypatch):
    def of(name, *shards):
        (tmp_path / name).mkdir()
        for number, shard in enumerate(shards):
            save_file(shard, tmp_path / name / f"model-{number}.safetensors")
        return fingerprint.weights_fingerprint(tmp_path / name)

    monkeypatch.setattr(fingerprint, "READ_BUDGET", 2**17)
    a, b = torch.rand(2**18), torch.rand(2**18)
    between_windows = b.index_fill(0, torch.tensor(2**13), 2)
    whole = of("whole", {"a": a, "b": b})
    assert (
        whole == of("sharded", {"b": b}, {"a": a}) == of("unread", {"a": a, "b": between_windows})
    )
    assert whole not in (
        None,
        of("tuned", {"a": a, "b": b + 1e-4}),
        of("swapped", {"a": b, "b": a}),
    )


def test_a_resume_names_each_input_that_has_changed_and_no_other(config, caplog):
    Path("tools.py").write_text(TOOL)
    shutil.copytree("base", "grader")
    Path("graded.py").write_text("def graded(completion, model):\n    return 0.0\n")
    config["rewards"] += [{"name": "graded.py:graded", "model": "grader"}]
    config["rollout"]["environment"] = {"name": "tools", "tools": ["tools.py:look"]}
    config["model"]["name"] = str(tiny.save_model(Path("long"), max_position_embeddings=1024))
    train(config)
    warned(caplog)
    train(config, resume=True)
    assert "changed" not in warned(caplog)

    tiny.write_jsonl(Path("rows.jsonl"), [row | {"tests": []} for row in ROWS])
    Path("fingerprinted_helper.py").write_text("SCALE = -1\n")
    Path("tools.py").write_text(TOOL.replace("sea", "sky"))
    nudge_one_weight("grader/model.safetensors")
    Path("long/generation_config.json").write_text("{}")
    train(config, resume=True)

    assert warned(caplog).partition("read them: ")[2].splitlines()[0].rstrip(".").split("; ") == [
        "model (generation_config.json)",
        "data.train (column 'tests')",
        "data.eval (column 'tests')",
        "the code of rewards.0 (fingerprinted_helper.py)",
        "rewards.1.model (weights)",
        "the code of rollout.environment.tools.0 (tools.py)",
    ]


def test_code_without_a_file_or_a_name_is_told_apart():
    def in_a_cell(source):
        exec(source, cell := {"__name__": "no_such_module"})
        return cell["reward"]

    def makers():
        return [
            in_a_cell("def reward(completion): return 1"),
            in_a_cell("def reward(completion): return 2"),
            in_a_cell("class reward:\n def __call__(self): return 3")(),
            in_a_cell("class reward:\n def __call__(self): return 4")(),
            partial(tiny.share_of_digits, scale=1),
            partial(tiny.share_of_digits, scale=2),
            lambda completion: 1,
            lambda completion: 2,
        ]

    first, again = ([json.dumps(code_fingerprints(f)) for f in makers()] for _ in range(2))
    assert (first, len(set(first))) == (again, 8)


def test_an_image_file_and_the_far_end_of_a_stream_count_as_rows(tmp_path):
    def of(rows, **settings):
        data = DataConfig(train=tmp_path / "rows.jsonl", **settings)
        splits = Splits(RowLoader(rows, str, data, seed=0), [], [], None)
        return data_fingerprints(splits, data, takes_images=True)["data.train"]

    row = Row({"prompt": [{"type": "image", "path": "a.PNG"}]}, "line 1", tmp_path)
    seen = []
    for content in (b"1", b"2"):
        (tmp_path / "a.PNG").write_bytes(content)
        (tmp_path / "rows.jsonl").write_bytes(b"{}\n" * 5000 + content)
        seen.append((of([row])["image files"], of(iter([row]), streaming=True)["files"]))
    assert all(before != after for before, after in zip(*seen, strict=True))


def test_the_best_step_is_chosen_anew_under_another_reward(config):
    config["train"] |= {"keep_checkpoints": 1, "eval_every": 1}
    train(config)
    Path("mine.py").write_text("def reward(completion):\n    return -5.0\n")
    train(config, "train.steps=3", resume=True)
    train(config, "train.steps=4", resume=True)
    assert json.loads(Path("run/checkpoints/best.json").read_text())["step"] == 2
    assert sorted(path.name[-1] for path in Path("run/checkpoints").glob("step-*")) == list("124")


@pytest.mark.parametrize("copy_file", [shutil.copy, os.link])
def test_a_copied_run_goes_on_by_itself(config, cli, copy_file):
    train(config)
    Path("run/wandb_run_id").write_text("original")
    shutil.copytree("run", "copy", copy_function=copy_file)
    before = contents("run")

    status, _, errors = cli("train", "--config", "copy/config.yaml", "--resume", "train.steps=2")

    assert status == 0, errors
    assert contents("run") == before
    assert tiny.read_jsonl(Path("copy/metrics.jsonl"))[-1]["step"] == 2
    assert not Path("copy/wandb_run_id").exists()


def test_a_local_runs_config_does_not_turn_the_correction_of_a_server_off(config):
    train(config)
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    stored["algorithm"]["mismatch_correction"] = None
    Path("earlier.yaml").write_text(yaml.safe_dump(stored))
    stored["rollout"]["sampler"] = "vllm"
    Path("chosen.yaml").write_text(yaml.safe_dump(stored))

    def correction(source):
        served = ["rollout.sampler=vllm", "rollout.max_staleness=1"]
        return thinkrl.load_config(source, served).algorithm.mismatch_correction

    for source in ("run/config.yaml", "earlier.yaml", {"extends": "earlier.yaml"}):
        assert correction(source) == "token_truncate"
    assert correction("chosen.yaml") is None


def test_no_finished_model_is_overwritten(config):
    train(config, "train.steps=2")
    Path("run/model/README.md").write_text("second")
    train(config, "train.steps=2", resume=True)
    assert not list(Path("run").glob("model-*"))

    for mark in ("again", None):
        shutil.rmtree("run/checkpoints/step-000002")
        train(config, "train.steps=2" if mark else "train.steps=1", resume=True)
        if mark:
            Path("run/model/README.md").write_text(mark)

    notes = {path.parent.name: path.read_text() for path in Path("run").glob("*/README.md")}
    assert notes == {"model-step-000002": "second", "model-step-000002-2": "again"}


def test_each_missing_file_is_named(config, caplog):
    train(config, "train.steps=3")
    whole = contents("run/model")
    names = ("metrics.jsonl", "samples.jsonl", "fingerprints.json", "model/model.safetensors")
    for name in names:
        shutil.copytree("run", copy := f"copy{names.index(name)}")
        Path(copy, name).unlink()
        warned(caplog)
        thinkrl.report(copy)
        assert f"lacks {name}" in warned(caplog)
        train(config, "train.steps=3", f"train.output_dir={copy}", resume=True)
        assert Path(name).name in warned(caplog)
        assert Path(copy, "model/model.safetensors").read_bytes() == whole[Path("run", names[3])]

    for gone in ("model", "checkpoints"):
        shutil.rmtree(Path("run", gone))
    with pytest.raises(InputError, match="got to step 3, but has no checkpoint"):
        train(config, "train.steps=3", resume=True)
    assert len(tiny.read_jsonl(Path("run/metrics.jsonl"))) == 4
    Path("run/config.yaml").unlink()
    with pytest.raises(InputError, match=r"its config\.yaml is missing"):
        train(config, resume=True)
