import pytest
import torch

from tests import tiny
from tests.test_models.test_diffusion.helpers import KINDS, MASK, logits_of, make_model, make_policy
from thinkrl.data import Image
from thinkrl.rollouts.base import completion_text
from thinkrl.sampling import Request, SamplingParams
from thinkrl.sampling.denoising import DenoisingSampler
from thinkrl.utils.errors import InputError, ThinkRLError

PROMPTS = [(1, 9), (1, 20, 21, 22, 23), (7,)]
TOKENIZER = tiny.make_tokenizer()
SCORES = {
    "confidence": lambda probs: probs.max(),
    "margin": lambda probs: probs.sort().values[-1] - probs.sort().values[-2],
    "entropy": lambda probs: torch.xlogy(probs, probs).sum(),
}


@pytest.fixture(scope="module")
def model():
    return make_model(initializer_range=0.4)


def sample(model, prompts=PROMPTS, *, stop_tokens=(), max_concurrent=None, first_seed=0, **params):
    sampler = DenoisingSampler(
        make_policy(model), TOKENIZER, stop_tokens=stop_tokens, max_concurrent=max_concurrent
    )
    params = SamplingParams(**{"max_new_tokens": 8} | params)
    return sampler.sample([Request(p, params, seed) for seed, p in enumerate(prompts, first_seed)])


@torch.no_grad()
def probs_of(model, tokens, temperature=1.0):
    logits = logits_of(model, tokens).index_fill(1, torch.tensor(MASK), -torch.inf)
    return (logits / temperature).softmax(1)


def slow_greedy(model, prompt, blocks, order="confidence", threshold=0.0):
    """`blocks` holds the quota of each step of each block."""
    tokens = [*prompt, *[MASK] * sum(map(sum, blocks))]
    steps, start = [0] * len(tokens), len(prompt)
    for quotas in blocks:
        left, quotas, owed = list(range(start, start + sum(quotas))), list(quotas), 0
        start += len(left)
        while left:
            probs, step = probs_of(model, tokens), max(steps) + 1
            owed += quotas.pop(0) if quotas else 0
            best, *others = sorted(left, key=lambda t: -SCORES[order](probs[t]))[:owed]
            for t in [best, *(t for t in others if probs[t].max() >= threshold)]:
                tokens[t], steps[t], owed = int(probs[t].argmax()), step, owed - 1
                left.remove(t)
    return tuple(tokens), tuple(steps)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("denoising", "blocks"),
    [
        ({}, [[1] * 8]),
        ({"steps": 3, "order": "margin"}, [[3, 3, 2]]),
        ({"steps": 4, "block_length": 4, "order": "entropy"}, [[2, 2], [2, 2]]),
        ({"steps": 1, "block_length": 3}, [[3], [3], [2]]),
        ({"steps": 99, "block_length": 5}, [[1] * 5, [1] * 3]),
        ({"steps": 2, "threshold": 0.45}, [[4, 4]]),
        ({"threshold": 0.45, "block_length": 4}, [[4], [4]]),
    ],
)
def test_a_batch_is_written_as_a_slow_loop_writes_each_row(kind, denoising, blocks):
    model = make_model(kind, initializer_range=0.4)
    rules = {key: denoising[key] for key in denoising.keys() & {"order", "threshold"}}
    traces = sample(model, temperature=0, denoising=denoising)
    expected = [slow_greedy(model, prompt, blocks, **rules) for prompt in PROMPTS]
    assert [(trace.token_ids, trace.commit_steps) for trace in traces] == expected
    assert {(t.finish_reason, t.sampler_logprobs) for t in traces} == {("length", None)}
    if "threshold" in rules:
        assert any(sum(map(len, blocks)) < max(steps) < 8 for _, steps in expected)


@pytest.mark.parametrize("denoising", [{"order": "random"}, {"order_temperature": 0.5, "steps": 4}])
def test_a_row_depends_on_its_seed_and_not_on_its_neighbours(model, denoising):
    options = {"denoising": denoising, "top_p": 0.9, "repetition_penalty": 1.5}
    options["stop_tokens"] = range(4, 12)
    prompts = PROMPTS * 2
    alone = [sample(model, [p], first_seed=seed, **options)[0] for seed, p in enumerate(prompts)]
    assert sample(model, prompts, max_concurrent=4, **options) == alone
    assert len({trace.token_ids for trace in alone}) == len(prompts)


def test_tokens_follow_the_tempered_distribution_without_the_mask(model):
    traces = sample(model, [(1, 9)] * 1500, max_new_tokens=1, temperature=2.0, max_concurrent=500)
    counts = torch.tensor([trace.token_ids[-1] for trace in traces]).bincount(None, tiny.VOCAB_SIZE)
    assert counts[MASK] == 0
    assert (counts / 1500 - probs_of(model, [1, 9, MASK], 2.0)[-1]).abs().max() < 0.03


@pytest.mark.parametrize("denoising", [{"order": "random"}, {"order_temperature": 0.1}])
def test_the_first_position_is_drawn_as_the_order_says(model, denoising):
    traces = sample(model, [(1, 9)] * 600, max_new_tokens=3, temperature=0, denoising=denoising)
    firsts = torch.tensor([trace.commit_steps[2:].index(1) for trace in traces])
    confidence = probs_of(model, [1, 9, MASK, MASK, MASK])[2:].amax(1)
    expected = (confidence / denoising.get("order_temperature", torch.inf)).softmax(0)
    assert (firsts.bincount(None, 3) / 600 - expected).abs().max() < 0.06


def test_an_answer_ends_at_its_first_stop_and_no_more_steps_are_made(model):
    options = {"prompts": PROMPTS[:1], "denoising": {"block_length": 2}, "temperature": 9.0}
    answer = sample(model, **options)[0].completion_ids
    assert answer[3] not in answer[:3]
    (trace,) = sample(model, stop_tokens=[answer[3]], **options)
    assert (trace.completion_ids, trace.finish_reason) == (answer[:4], "stop_token")
    assert (trace.token_ids[6:], trace.commit_steps[6:]) == ((tiny.EOS,) * 4, (5,) * 4)
    assert completion_text(TOKENIZER, trace, SamplingParams()) == TOKENIZER.decode(answer[:3])
    (trace,) = sample(model, stop=TOKENIZER.decode(answer[2:4]), **options)
    assert (trace.completion_ids, trace.finish_reason) == (answer[:4], "stop_string")


def test_logits_that_are_not_finite_are_reported():
    model = make_model()
    model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(ThinkRLError, match="not finite"):
        sample(model)


def test_images_are_refused_and_not_ignored(model):
    request = Request(PROMPTS[0], SamplingParams(max_new_tokens=2), images=(Image.read(b"x"),))
    with pytest.raises(InputError, match="would not show to the model"):
        DenoisingSampler(make_policy(model), TOKENIZER).sample([request])
