import itertools

import numpy as np
import pytest
import torch

from tests import tiny
from tests.test_models.test_diffusion.helpers import (
    MASK,
    byte_tokenizer,
    make_model,
    make_policy,
    written,
)
from thinkrl.algorithms.sft import SFT
from thinkrl.models.diffusion.syntax import SourceText
from thinkrl.sampling import Request, SamplingParams
from thinkrl.sampling.denoising import DenoisingSampler

pytest.importorskip("tree_sitter")

TOKENIZER = byte_tokenizer()
ANSWER = "So:\n```py\nx=f(y)\n```"
# module > expression_statement > assignment > [x, =, call > [f, argument_list > [(, y, )]]]
DEPTHS = [-1] * 10 + [3, 3, 4, 5, 5, 5] + [-1] * 4


def ids(text):
    return TOKENIZER.encode(text)


def make_sft(learning_rate=0.0, budget=2048, model=None, **masking):
    policy = make_policy(model or make_model(vocab_size=len(TOKENIZER)), TOKENIZER)
    options = {"learning_rate": learning_rate, "max_tokens_per_microbatch": budget}
    return SFT(policy, masking=masking, **options)


def answers(*texts):
    return written(*[((1, 9), (*ids(text), tiny.EOS)) for text in texts])


@pytest.mark.parametrize(
    ("language", "pieces"),
    [
        # A string is a node of its own: its quotes and its content are leaves.
        ("python", [("é=", 3), ('"日本\\n"', 4), ("\n", -1), ("# 🙂", 1), ("\n", -1), ("z", 2)]),
        # translation_unit > declaration > [int, init_declarator > [a, =, binary_expression], ;]
        ("c", [("/*ñ*/", 1), ("int", 2), (" ", -1), ("a=", 3), ("1+2", 4), (";", 2)]),
        # ... > namespace_definition > declaration_list > declaration
        (
            "cpp",
            [("namespace", 2), ("/*π*/", 2), ("{", 3), ("int", 4), (" ", -1), ("b;", 4), ("}", 3)],
        ),
    ],
)
def test_depths_are_right_after_characters_of_several_bytes(language, pieces):
    code = "".join(text for text, _ in pieces)
    expected = [depth for text, depth in pieces for _ in text.encode()]
    assert SourceText(TOKENIZER, ids(code), language).depths().tolist() == expected
    opening = f"Voilà:\n```{language}\n"
    fenced = SourceText(TOKENIZER, ids(f"{opening}{code}\n```"), "python").depths().tolist()
    assert fenced == [-1] * len(opening.encode()) + expected + [-1] * 4


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        ("```sh\nls\n```", [-1] * 12),
        ("z\n```\nok", [2] + [-1] * 7),
        ("```c++\n;", [-1] * 7 + [2]),
    ],
)
def test_only_code_in_a_known_language_has_depths(text, expected):
    assert SourceText(TOKENIZER, ids(text), "python").depths().tolist() == expected


def test_a_token_takes_its_shallowest_leaf():
    tokenizer = tiny.make_tokenizer(adds_bos=False)
    tokenizer.add_tokens(["=b"])
    text = SourceText(tokenizer, tokenizer.encode("a=b+c   "), "python")
    assert text.depths().tolist() == [3, 3, 4, 4, -1, -1, -1]
    # The spaces have depth 5, so the characters' heights are 3 3 2 2 2 1 1 1.
    assert text.weights() == pytest.approx(np.array([3, 3, 2, 2, 1, 1, 1]) / (15 / 8))


def test_the_deepest_code_is_masked_first_and_the_rest_by_its_own_count():
    sft = make_sft(order="deepest_first", ratios=[0.5, 0.7], copies=2, weighting="uniform")
    batch = sft.weigh(sft.prepare(answers(ANSWER)))
    assert batch["depths"][0].tolist() == [-1, -1, *DEPTHS, -1]
    masks = sorted(batch["masks"][0].T.tolist(), key=sum)
    assert [mask[12:18] for mask in masks] == [[0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 1, 1]]
    assert [sum(mask) for mask in masks] == [3 + 7, 4 + 10]


def test_the_joint_loss_adds_half_the_mean_hinge_over_pairs():
    model, margin = make_model(vocab_size=len(TOKENIZER), rank_margin=0.3), 0.3
    torch.nn.init.normal_(model.rank_head.weight, std=0.2)
    options = {"model": model, "ratios": [1.0], "answer_length": 1}
    batch, hinges, right = answers(ANSWER, "a+b"), [], []
    for depths in (DEPTHS, [3, 3, 3]):
        hidden = model.model(torch.tensor([[1, 9, *[MASK] * (len(depths) + 1)]])).last_hidden_state
        code = [
            (d, v) for d, v in zip(depths, model.rank_head(hidden)[0, 1:, 0], strict=False) if d > 0
        ]
        for (d, v), (other_d, other_v) in itertools.combinations(code, 2):
            gap = (v - other_v) * np.sign(d - other_d)
            excess = abs(v - other_v) - margin if d == other_d else margin + 1e-6 - gap
            hinges.append(excess.relu())
            right += [float(gap > 0)] * (d != other_d)
    expected = make_sft(**options).compute_loss(batch)["loss"] + 0.5 * sum(hinges) / len(hinges)
    gradient = tiny.gradient_of(expected, model)
    sft = make_sft(budget=1, rank_head="joint", **options)
    metrics = sft.evaluate(batch)
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert metrics["rank_accuracy"] == pytest.approx(np.mean(right))
    tiny.assert_same_direction(tiny.applied_gradient(sft, batch), gradient / gradient.norm())


def test_alone_the_head_learns_the_order_and_nothing_else_moves():
    sft = make_sft(0.02, rank_head="alone", rank_margin=0.5, ratios=[0.8])
    model, batch = sft.policy.model, answers(*[ANSWER] * 8)
    before = tiny.flat_weights(model.model)
    assert sft.evaluate(batch)["rank_accuracy"] == 0
    for _ in range(40):
        sft.training_step(batch)
    assert sft.evaluate(batch)["rank_accuracy"] > 0.75
    assert torch.equal(tiny.flat_weights(model.model), before)


@pytest.mark.parametrize(
    ("guide", "order"),
    [(None, "y(f=x)"), ("parser", "fy(=x)"), ("rank_head", "fy(=x)")],
)
def test_a_guide_stretches_shallow_tokens_away_from_the_mean(guide, order, monkeypatch):
    """The weights are 18/11 for x and =, 12/11 for f and 6/11 for the rest."""
    code, probs = "x=f(y)", torch.tensor([0.5, 0.55, 0.8, 0.82, 0.85, 0.3])
    policy = make_policy(make_model(vocab_size=len(TOKENIZER), rank_margin=0.1), TOKENIZER)
    table = ((1 - probs) / (len(TOKENIZER) - 2))[:, None].repeat(1, len(TOKENIZER))
    table[range(6), ids(code)] = probs
    ranks = torch.tensor([0.0, 0.05, 0.3, 7.0, 7.05, 7.0])
    monkeypatch.setattr(policy, "predicting_states", lambda _, __, at: at.nonzero()[:, 1] - 1)
    monkeypatch.setattr(policy.head, "forward", lambda positions: table[positions].log())
    monkeypatch.setattr(policy, "ranks", lambda positions: ranks[positions])
    params = SamplingParams(max_new_tokens=6, temperature=0, denoising={"guide": guide})
    (trace,) = DenoisingSampler(policy, TOKENIZER).sample([Request((1,), params)])
    assert "".join(code[i] for i in np.argsort(trace.commit_steps[1:])) == order
