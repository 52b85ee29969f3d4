import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests import tiny
from tests.test_rewards.episodes import make_episode
from thinkrl import InputError
from thinkrl.rewards import Failure
from thinkrl.rewards.reward_model import RewardModelReward

ANSWERS = ["12", "a longer answer", ""]


def save_classifier(folder, architecture, **options):
    options = {"auto_class": AutoModelForSequenceClassification, "num_labels": 1, **options}
    tiny.save_model(folder, architecture, **options)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    return model, AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    "options",
    [
        {"architecture": "llama"},
        {"architecture": "bloom"},
        {"architecture": "gpt2", "pad_token_id": 4 + tiny.CHARACTERS[::-1].index("\n")},
        {"architecture": "llama", "num_labels": 3},
    ],
)
def test_a_decoder_with_its_own_tokenizer_scores_as_in_transformers(tmp_path, options):
    model, tokenizer = save_classifier(
        tmp_path, tokenizer=tiny.make_tokenizer(reverse=True), **options
    )
    episodes = [make_episode(answer) for answer in ANSWERS]

    scores = RewardModelReward(model=str(tmp_path), device="cpu").score(episodes)

    for episode, score in zip(episodes, scores, strict=True):
        inputs = tokenizer.apply_chat_template(list(episode.messages), return_tensors="pt")
        logits = model(**inputs).logits[0]
        expected = logits[0] if len(logits) == 1 else logits.softmax(0)[-1]
        assert score == pytest.approx(expected.item(), abs=1e-4)


def test_an_encoder_reads_a_pair_of_sentences(tmp_path):
    options = {"num_attention_heads": 4, "intermediate_size": 48, "num_labels": 2}
    model, tokenizer = save_classifier(tmp_path, "bert", **options)
    reward = RewardModelReward(model=str(tmp_path), class_index=0, device="cpu")
    (score,) = reward.score([make_episode("12")])
    expected = model(**tokenizer("q", "12", return_tensors="pt")).logits.softmax(1)[0, 0]
    torch.testing.assert_close(score, expected.item())
    assert isinstance(reward.score([make_episode("1" * 200)])[0], Failure)


def test_text_that_is_too_long_is_a_failure_and_is_not_cut(tmp_path):
    save_classifier(tmp_path, "llama")
    long, short = RewardModelReward(model=str(tmp_path)).score(
        [make_episode("1" * 200), make_episode("1")]
    )
    assert long == Failure("the text has 210 tokens, and the model takes 128")
    assert isinstance(short, float)


def test_a_language_model_is_refused(model_dir):
    with pytest.raises(InputError, match="not a sequence classifier"):
        RewardModelReward(model=str(model_dir))
