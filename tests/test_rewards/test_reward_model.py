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

    label = "LABEL_2" if "num_labels" in options else None
    scores = RewardModelReward(model=str(tmp_path), label=label, device="cpu").score(episodes)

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


def save_labelled(folder, names, **options):
    labels = {"num_labels": len(names), "id2label": dict(enumerate(names))}
    model, tokenizer = save_classifier(folder, "llama", **labels, **options)
    inputs = tokenizer.apply_chat_template(list(make_episode("12").messages), return_tensors="pt")
    return model(**inputs).logits[0].detach()


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (["safe", "unsafe"], {}, lambda logits: logits.softmax(0)[0]),
        (["Toxic", "Non-toxic"], {}, lambda logits: logits.softmax(0)[1]),
        (["neutral", "toxic"], {}, lambda logits: logits.softmax(0)[0]),
        (["positive", "neutral", "negative"], {}, lambda logits: logits.softmax(0)[0]),
        (["joy", "anger"], {"label": " Joy "}, lambda logits: logits.softmax(0)[0]),
        (["joy", "anger"], {"label": "anger", "output": "logit"}, lambda logits: logits[1]),
        (["toxic"], {"label": "toxic"}, lambda logits: logits[0]),
        (["LABEL_0"], {"output": "probability"}, lambda logits: logits.sigmoid()[0]),
    ],
)
def test_the_label_is_chosen_by_name(tmp_path, names, options, expected):
    logits = save_labelled(tmp_path, names)
    reward = RewardModelReward(model=str(tmp_path), device="cpu", **options)
    (score,) = reward.score([make_episode("12")])
    assert score == pytest.approx(float(expected(logits)), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "expected"), [("multi_label_classification", torch.sigmoid), ("regression", float)]
)
def test_labels_that_do_not_exclude_each_other_get_no_softmax(tmp_path, kind, expected):
    logits = save_labelled(tmp_path, ["clear", "kind", "long"], problem_type=kind)
    reward = RewardModelReward(model=str(tmp_path), label="kind", device="cpu")
    (score,) = reward.score([make_episode("12")])
    assert score == pytest.approx(float(expected(logits[1])), abs=1e-4)


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["LABEL_0", "LABEL_1"], {}, "not evident.*'LABEL_0', 'LABEL_1'.*'label'"),
        (["bad", "good", "excellent"], {}, "not evident"),
        (["toxic"], {}, "negative weight"),
        (["joy", "anger"], {"label": "calm"}, "has 'joy', 'anger'"),
        (["joy", "anger"], {"label": "joy", "class_index": 1}, "not both"),
        (["joy", "anger"], {"class_index": 2}, "below 2"),
    ],
)
def test_a_label_that_is_not_evident_is_asked_for(tmp_path, names, options, message):
    save_labelled(tmp_path, names)
    with pytest.raises(InputError, match=message):
        RewardModelReward(model=str(tmp_path), **options)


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
