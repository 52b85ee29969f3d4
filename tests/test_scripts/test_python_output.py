"""What the commands' functions print and make when they are called from Python."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.utils import logging

import thinkrl
from tests import tiny
from thinkrl.models import ModelConfig, ModelSource


def test_transformers_draws_bars_only_outside_a_job(config, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logging, "_tqdm_active", True)
    result = thinkrl.train(config, {"train.steps": 1}, progress=False)
    thinkrl.export(result.output_dir, tmp_path / "merged")
    assert "%|" not in capsys.readouterr().err
    AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert "%|" in capsys.readouterr().err


def test_the_folders_above_an_output_are_made(tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"completion": "4", "answer": "4"}])
    thinkrl.score(rows, "math", out=tmp_path / "new/folder/scored.jsonl")
    assert tiny.read_jsonl(tmp_path / "new/folder/scored.jsonl")[0]["reward"] == 1
    with pytest.raises(thinkrl.InputError, match=r"cannot write to .*rows\.jsonl"):
        thinkrl.score(rows, "math", out=rows / "scored.jsonl")


def test_a_new_head_is_not_reported_but_a_stray_tensor_is(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(logging.get_logger(), "propagate", True)
    tiny.save_model(tmp_path, tie_word_embeddings=False)
    source = ModelSource.open(ModelConfig(name=tmp_path, device="cpu"))
    source.load("scalar", trainable=True)
    assert "LOAD REPORT" not in caplog.text
    file = tmp_path / "model.safetensors"
    save_file({**load_file(file), "stray.weight": torch.zeros(1)}, tmp_path / "new")
    (tmp_path / "new").replace(file)
    source.load("scalar", trainable=True)
    assert "stray.weight" in caplog.text
