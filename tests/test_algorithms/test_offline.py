import math

import pytest
import torch

from tests import tiny
from thinkrl import InputError
from thinkrl.data import Batch, Trace
from thinkrl.registry import ALGORITHM_REGISTRY


def record_embedded(model):
    embedded = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: embedded.append(ids[0].numel())
    )
    return embedded


def make_batch(*rows, **columns):
    traces = [Trace((*p, *a), (False,) * len(p) + (True,) * len(a)) for p, a in rows]
    return Batch.from_traces(traces, **{k: torch.tensor(v) for k, v in columns.items()})


def test_dpo_starts_at_ln_2():
    losses = ALGORITHM_REGISTRY["dpo"](tiny.make_model("gpt2")).compute_loss(tiny.grouped_rows())
    assert losses["loss"].item() == pytest.approx(math.log(2))


def test_a_pairs_prompt_is_computed_once_and_the_reference_scores_a_row_once():
    model, reference = tiny.make_model(), tiny.make_model()
    algorithm = ALGORITHM_REGISTRY["dpo"](model, reference, max_tokens_per_microbatch=15)
    by_policy, by_reference = record_embedded(model), record_embedded(reference)
    pair = make_batch(([9] * 10, [4, 5]), ([9] * 10, [6, 7, 8]))

    for _ in range(3):
        algorithm.training_step(pair)

    assert (by_policy, by_reference) == ([15] * 3, [15])


def test_pairs_need_an_even_number_of_rows():
    with pytest.raises(InputError, match="as many rejected"):
        ALGORITHM_REGISTRY["simpo"](tiny.make_model()).compute_loss(make_batch(([1], [2])))


def test_sft_and_orpos_first_term_are_transformers_own_loss():
    model, rows = tiny.make_model().eval(), tiny.grouped_rows()
    del rows["rewards"], rows["group_ids"]
    labels = rows["input_ids"].masked_fill(rows["loss_mask"] == 0, -100)
    for name, term, count in (("sft", "loss", 12), ("orpo", "nll", 6)):
        actual = ALGORITHM_REGISTRY[name](model).compute_loss(rows)[term]
        expected = model(rows["input_ids"][:count], labels=labels[:count]).loss
        torch.testing.assert_close(actual, expected)
        tiny.assert_same_direction(*(tiny.gradient_of(loss, model) for loss in (actual, expected)))


def test_ktos_reference_point_pairs_each_prompt_with_another_prompts_answer():
    models = [tiny.make_model(seed=seed) for seed in (0, 1)]
    rows = [([5, 6], [7]), ([5, 6], [8, 9]), ([10], [11, 12, 13])]
    mismatched = make_batch(([5, 6], [11, 12, 13]), ([5, 6], [11, 12, 13]), ([10], [7]))
    first, second = (tiny.score_one_by_one(model, mismatched)[0].sum().item() for model in models)

    for policy, reference, gap in ((*models, first - second), (*models[::-1], second - first)):
        algorithm = ALGORITHM_REGISTRY["kto"](policy, reference)
        point = algorithm.compute_loss(make_batch(*rows, rewards=[1.0, 0, 1]))["reference_point"]
        assert point.item() == pytest.approx(max(0, gap / 3), abs=1e-4)
