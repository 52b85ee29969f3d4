"""A scorer that ThinkRL trained is read in the format that it was trained in."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import thinkrl
from tests import tiny
from tests.test_rewards.episodes import make_episode
from tests.test_rewards.test_steps.helpers import build, solution
from thinkrl.rewards.reward_model import RewardModelReward

ROW = {"prompt": "q", "chosen": "1", "rejected": "2", "steps": ["1", "2"], "first_error": 1}


@pytest.fixture(
    params=[pytest.param(None, marks=pytest.mark.exhaustive), {"method": "lora", "r": 2}],
    ids=["whole", "adapter"],
)
def trained(request, model_dir, tmp_path):
    """Trains on plain text after a system prompt, and gives the saved and the exported model."""

    def train(algorithm):
        rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [ROW])
        config = {
            "model": {"name": model_dir, "device": "cpu"},
            "algorithm": {"name": algorithm, "learning_rate": 0.05},
            "data": {"train": rows, "eval": None, "chat": False, "system_prompt": "s"},
            "peft": request.param,
            "train": {"steps": 2, "batch_size": 1, "output_dir": tmp_path / "run"},
        }
        saved = thinkrl.train(config, progress=False).model_dir
        thinkrl.export(saved, tmp_path / "merged")
        return saved, tmp_path / "merged"

    return train


def last_score(folder, text):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    token_ids = AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=False)
    return model.score(model.base_model(torch.tensor([token_ids])).last_hidden_state[0, -1])


def test_a_reward_model_is_read_as_it_was_trained(trained):
    saved, merged = trained("reward_model")
    expected = pytest.approx(last_score(merged, "<bos>s\n\nq1<eos>").item(), abs=1e-4)
    for folder in (saved, merged):
        assert RewardModelReward(model=folder).score([make_episode("1")]) == [expected]
    assert RewardModelReward(model=saved, chat=True).score([make_episode("1")]) != [expected]


def test_a_prm_is_read_as_it_was_trained(trained):
    saved, merged = trained("prm")
    expected = pytest.approx(last_score(merged, "<bos>s\n\nq1\n").sigmoid().item(), abs=1e-4)
    for folder in (saved, merged):
        assert build("prm", model=folder).score([solution("q", "1")]) == [[expected]]
    assert build("prm", model=saved, chat=True).score([solution("q", "1")]) != [[expected]]
