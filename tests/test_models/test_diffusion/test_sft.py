import pytest
import torch

from tests import tiny
from tests.test_models.test_diffusion.helpers import logprobs_under, make_model, written
from thinkrl.algorithms.sft import SFT

ROWS = [((1, 9), (20, 21, 22, 23, 24, 25, 26, tiny.EOS)), ((1, 9, 8, 7), (30, 31, tiny.EOS))]


def masked_batch(rows=ROWS, model=None, **masking):
    sft = SFT(model or make_model(), masking=masking)
    return sft, sft.weigh(sft.prepare(written(*rows)))


def cart(masked, t, rate=0.3):
    return sum(0.5 * rate * (1 - rate) ** (abs(t - i) - 1) for i, m in enumerate(masked) if not m)


@pytest.mark.parametrize(
    ("masking", "weight"),
    [
        ({"weighting": "elbo"}, lambda masked, t: 1 / 0.75),
        ({"weighting": "inverse_time"}, lambda masked, t: 1 / 0.75),
        ({"weighting": "linear"}, lambda masked, t: 0.25),
        ({"weighting": "uniform"}, lambda masked, t: 1),
        ({"weighting": "cart", "cart_rate": 0.3}, cart),
    ],
)
def test_the_loss_is_that_of_the_papers(masking, weight):
    sft, batch = masked_batch(ratios=[0.75], answer_length=4, **masking)
    sums = []
    for row, tokens in enumerate([(*ROWS[0][0], *ROWS[0][1]), (1, 9, 8, 7, 30, 31, 0, 0)]):
        masked = batch["masks"][row, : len(tokens), 0]
        assert masked.sum() == (6, 3)[row]
        assert not masked[: len(ROWS[row][0])].any()
        losses = -logprobs_under(sft.policy.model, tokens, masked)
        sums.append(sum(weight(masked, t) * losses[t] for t in range(len(tokens)) if masked[t]))
    is_elbo = masking["weighting"] == "elbo"
    expected = (sums[0] / 8 + sums[1] / 4) / 2 if is_elbo else sum(sums) / 9
    torch.testing.assert_close(sft.compute_loss(written(*ROWS))["loss"], expected)


def test_by_default_each_token_is_masked_at_a_uniform_rate_and_weighed_by_its_inverse():
    _, batch = masked_batch([((1,), (20,) * 100)] * 100, copies=4)
    shares, weights = batch["masks"][:, 1:].float().mean(1), batch["mask_weights"].amax(1)
    assert (shares - 1 / weights)[weights > 0].abs().mean() < 0.05
    assert shares.flatten().quantile(torch.tensor([0.25, 0.75])).tolist() == pytest.approx(
        [0.25, 0.75], abs=0.06
    )
    total = (batch["mask_weights"].sum(2) * batch["loss_weights"]).sum()
    assert float(total) == pytest.approx(1, abs=0.05)


def test_the_tail_reaches_the_longest_answer_but_follows_no_cut_and_fits_the_context():
    rows = [*ROWS, ((1,), (20, 21)), ((1,) * 7, (20, tiny.END_OF_TURN))]
    model = make_model(max_position_embeddings=13)
    model.generation_config.eos_token_id = [tiny.END_OF_TURN, tiny.EOS]
    _, batch = masked_batch(rows, model)
    assert batch["loss_mask"].sum(1).tolist() == [8, 8, 2, 6]
    assert batch.sequences()[3][7:] == [20, tiny.END_OF_TURN, *[tiny.EOS] * 4]


def test_the_tail_can_count_as_one_token():
    options = {"weighting": "uniform", "ratios": [1.0], "answer_length": 8, "tail_as_one": True}
    sft, batch = masked_batch(ROWS[1:], **options)
    losses = -logprobs_under(sft.policy.model, batch["input_ids"][0], torch.arange(12) >= 4)
    torch.testing.assert_close(sft.loss(batch)["loss"], (losses[4:7].sum() + losses[7:].mean()) / 4)
