"""The Python examples, on a tiny model. `own_algorithm` is run by the algorithms' tests."""

import csv
import re
import runpy
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from tests import tiny
from thinkrl.registry import TASK_REGISTRY

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_script(monkeypatch, tmp_path):
    """Runs a script in a scratch folder, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(TASK_REGISTRY, "_entries", dict(TASK_REGISTRY._entries))

    def run(name, *arguments, run_name="__main__"):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name), run_name=run_name)

    return run


def test_own_reward_ends_with_a_trained_model_that_transformers_loads(run_script, model_dir):
    made = run_script("own_reward/train.py", f"model.name={model_dir}", "train.steps=2")

    assert Path("runs/own_reward/model/adapter_config.json").is_file()
    merged, base = map(AutoModelForCausalLM.from_pretrained, ("runs/own_reward/merged", model_dir))
    assert 0 < (tiny.flat_weights(merged) - tiny.flat_weights(base)).abs().max() < 0.01
    assert len(made["result"].samples_after) == 20
    answers = [("3 + 4 = 7.", False), ("7, or 8", False), ("7", True), ("", False)]
    assert [made["correct"](text, "7", is_cut) for text, is_cut in answers] == [1, 0, 0, 0]


def test_own_rewards_questions_have_the_right_answers():
    rows = list(csv.DictReader((EXAMPLES / "own_reward/questions.csv").read_text().splitlines()))
    sums = [sum(map(int, re.findall(r"\d+", row["question"]))) for row in rows]
    assert [int(row["answer"]) for row in rows] == sums != []


def test_own_loop_shortens_the_answers(run_script, model_dir, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_script("own_loop.py", "--model-name", model_dir, "--steps", 20, "--learning-rate", 1e-2)

    lengths = [float(text) for text in re.findall(r"length (\S+)", capsys.readouterr().out)]
    assert len(lengths) == 20
    assert 1 <= lengths[-1] < lengths[0] / 2


def test_own_environment_trains_and_scores_every_episode(run_script, tmp_path):
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=1024)
    small = ["train.steps=1", "rollout.prompts_per_step=2", "rollout.max_new_tokens=8"]

    result = run_script("own_environment.py", f"model.name={model}", *small)["result"]

    assert result.metrics[-1]["reward/environment/failures"] == 0
    assert result.metrics[-1]["reward/unscored"] == 0
    assert len(result.samples_after) == 9


def test_own_environment_pays_for_the_sum_of_what_its_tool_returns(run_script):
    warehouse = run_script("own_environment.py", run_name="example")["Warehouse"]()
    warehouse.reset({"items": ["bolts", "nails"]}, seed=3)
    calls = [
        {"function": {"name": "count", "arguments": {"item": item}}}
        for item in ("bolts", "nails", "cake")
    ]

    *counts, error = warehouse.step({"content": "", "tool_calls": calls}).observation

    assert "the items are bolts" in error["content"]
    total = sum(int(reply["content"]) for reply in counts)
    steps = [warehouse.step({"content": f"There are {n}."}) for n in (total, total + 1)]
    assert [(step.observation, step.reward) for step in steps] == [(None, 1), (None, 0)]
