"""The loss of `prm`, and its evaluation."""

import math

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests import tiny
from tests.test_rewards.test_steps.helpers import TOKENIZER, render
from thinkrl.data.batch import Batch
from thinkrl.registry import ALGORITHM_REGISTRY
from thinkrl.utils.errors import InputError

PRM = ALGORITHM_REGISTRY["prm"]


def make_model():
    return tiny.make_model(auto_class=AutoModelForSequenceClassification, num_labels=1).eval()


def batch_of(*rows):
    """A row is its prompt, its steps of one character each, and their labels."""
    return Batch.from_examples(
        [render({"prompt": p, "steps": list(s), "labels": labels}) for p, s, labels in rows]
    )


@pytest.mark.parametrize(
    ("settings", "targets"),
    [
        ({}, [0.25, 0, 1, 0, 0]),
        ({"labels": "hard"}, [1, 0, 1, 0, 0]),
        ({"zero_is_right": True}, [0.25, 1, 1, 0, 0]),
    ],
)
def test_the_loss_is_the_mean_cross_entropy_of_the_labelled_steps(settings, targets):
    model = make_model()
    batch = batch_of(("q", "abcd", [0.25, None, 0, None]), ("r", "efg", [True, -1, False]))
    prefixes = [("q", "a"), ("q", "abc"), ("r", "e"), ("r", "ef"), ("r", "efg")]
    expected = 0
    for (prompt, steps), target in zip(prefixes, targets, strict=True):
        text = f"u:{prompt}<end>\na:" + "\n".join(steps) + "\n"
        p = model(torch.tensor([TOKENIZER.encode(text)])).logits[0, 0].sigmoid()
        expected -= (target * p.log() + (1 - target) * (1 - p).log()) / 5
    algorithm = PRM(model, **settings)

    loss = algorithm.compute_loss(batch)["loss"]

    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert algorithm.evaluate(batch)["loss"] == pytest.approx(expected.item(), rel=1e-5)
    tiny.assert_same_direction(tiny.gradient_of(loss, model), tiny.gradient_of(expected, model))


@pytest.fixture
def reads_digits(monkeypatch):
    """A PRM whose logit for the step `d` is d - 4.5."""
    algorithm, zero = PRM(make_model()), TOKENIZER.convert_tokens_to_ids("0")

    def score(batch, *_):
        return {"rewards": (batch["input_ids"].roll(1, 1) - zero - 4.5)[batch["loss_mask"]]}

    monkeypatch.setattr(algorithm.policy, "_score_packed", score)
    return algorithm


def test_each_accuracy_and_baseline_equals_a_count_by_hand(reads_digits):
    metrics = reads_digits.evaluate(
        batch_of(
            # By its lowest step, the first is picked for p, though not by its last or its mean.
            ("p", "66", [1, 1]),
            ("p", "959", [1, 0, None]),
            # Only a step after the labels end keeps this one from being picked.
            ("p", "880", [1, 0, None]),
            ("q", "7", [1]),
            ("q", "79", [1, 0]),
            # Neither its first error nor its outcome is known.
            ("q", "99", [1, None]),
            ("r", "91", [1, 0]),
        )
    )
    del metrics["loss"]
    assert metrics == pytest.approx(
        {
            "accuracy": 9 / 12,
            "majority_accuracy": 8 / 12,
            "first_error_accuracy": 3 / 6,
            "first_error_majority_accuracy": 4 / 6,
            "best_of_n_accuracy": (1 + 1 / 2) / 2,
            "random_pick_accuracy": (1 / 3 + 1 / 2) / 2,
        }
    )


def test_figures_that_the_rows_do_not_allow_are_left_out(reads_digits):
    batch = batch_of(("p", "11", [None, 0]), ("q", "11", [None, 0]))
    plain = {name: batch[name] for name in ("input_ids", "loss_mask", "step_rewards")}
    expected = {"loss": math.log1p(math.exp(-3.5)), "accuracy": 1, "majority_accuracy": 1}
    assert reads_digits.evaluate(batch) == pytest.approx(expected, abs=1e-6)
    assert reads_digits.evaluate(plain) == pytest.approx(expected, abs=1e-6)


def test_a_batch_without_labels_is_refused():
    with pytest.raises(InputError, match="lacks step_rewards"):
        PRM(make_model()).compute_loss(tiny.grouped_rows())
