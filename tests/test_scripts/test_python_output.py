"""What the commands' functions print and make when they are called from Python."""

import pytest
from transformers import AutoModelForCausalLM
from transformers.utils import logging

import thinkrl
from tests import tiny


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
    with pytest.raises(thinkrl.InputError, match=r"cannot make .*rows\.jsonl"):
        thinkrl.score(rows, "math", out=rows / "scored.jsonl")
