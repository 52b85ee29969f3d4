import random

import pytest
import torch
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests import tiny
from tests.devices import on_each_device
from tests.test_models.cases import TYPICAL, few
from thinkrl import InputError, ThinkRLError
from thinkrl.data import Batch
from thinkrl.models import CausalPolicy
from thinkrl.sampling import LocalSampler, Request, SamplingParams

STOP_TOKENS = [0, 2, 7, 11]


def make_sampler(model, *, fast_path=True, stop_tokens=STOP_TOKENS, **options):
    policy = CausalPolicy(model, fast_path=fast_path)
    return LocalSampler(policy, tiny.make_tokenizer(), stop_tokens=stop_tokens, **options)


def make_requests(copies=3, **params):
    rng = random.Random(0)
    prompts = [(5, 6, 7, *rng.choices(range(3, 40), k=n)) for n in (0, 1, 4, 4, 9)] + [(8,)]
    params = SamplingParams(**{"max_new_tokens": 12, **params})
    return [Request(prompt, params, seed) for seed, prompt in enumerate(prompts * copies)]


@pytest.mark.parametrize(
    "architecture", few(tiny.ARCHITECTURES, *TYPICAL, "deepseek_v3", "gemma2", "lfm2")
)
def test_sampled_logprobs_equal_the_trainers_at_another_temperature(architecture):
    model = tiny.make_model(architecture).train()
    # Few rows at a time, so that rows finish, move and are replaced.
    traces = make_sampler(model, max_concurrent=5, max_tokens=9).sample(
        make_requests(temperature=0.6)
    )

    batch = Batch.from_traces(traces, temperature=torch.full((len(traces),), 0.6))
    assert len({len(trace.completion_ids) for trace in traces}) > 1
    trainers = CausalPolicy(model).score(batch).logprobs
    for expected in (trainers, tiny.score_one_by_one(model, batch, 0.6)[0]):
        torch.testing.assert_close(batch["sampler_logprobs"], expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("penalty", [1.0, 1.5])
@pytest.mark.parametrize("architecture", few(tiny.ARCHITECTURES, *TYPICAL))
def test_greedy_output_equals_that_of_transformers(architecture, penalty):
    model = tiny.make_model(architecture).eval()
    requests = make_requests(copies=1, temperature=0, repetition_penalty=penalty)

    traces = make_sampler(model, max_concurrent=4).sample(requests)

    for request, trace in zip(requests, traces, strict=True):
        prompt = torch.tensor([request.prompt_ids])
        expected = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=12,
            eos_token_id=STOP_TOKENS,
            pad_token_id=0,
            repetition_penalty=penalty,
        )
        assert list(trace.token_ids) == expected[0].tolist()


@pytest.mark.parametrize(
    "options", [{"fast_path": False}, {"max_concurrent": 1}, {"max_concurrent": 7}]
)
def test_a_sample_depends_on_its_seed_and_not_on_the_path_or_its_neighbours(options):
    model = tiny.make_model("gpt2")
    requests = make_requests(top_p=0.9) + make_requests(copies=1, max_new_tokens=3, top_k=5)
    expected = [trace.token_ids for trace in make_sampler(model).sample(requests)]

    traces = make_sampler(model, **options).sample(requests[::-1])

    assert [trace.token_ids for trace in traces[::-1]] == expected
    assert len(set(expected[:18])) > 12


def test_a_model_that_ignores_the_attention_mask_is_never_padded():
    model = tiny.make_model("rwkv", attention_hidden_size=32, intermediate_size=48, rescale_every=0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    batch = Batch.from_traces(make_sampler(model).sample(make_requests(copies=1)))
    expected = tiny.score_one_by_one(model, batch)[0]
    torch.testing.assert_close(batch["sampler_logprobs"], expected, atol=2e-4, rtol=0)


def test_each_prompt_is_computed_once_and_finished_rows_leave():
    model, requests, embedded = tiny.make_model(), make_requests(), []
    sampler = make_sampler(model)
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: embedded.append(ids[0]))

    traces = sampler.sample(requests)

    prefixes = {r.prompt_ids[: n + 1] for r in requests for n in range(len(r.prompt_ids))}
    num_fed_back = sum(len(trace.completion_ids) - 1 for trace in traces)
    # The first pass finds the shapes of the cache.
    assert sum(ids.numel() for ids in embedded[1:]) == len(prefixes) + num_fed_back


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [TemperatureLogitsWarper(0.5)]),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        (
            {"repetition_penalty": 3.0, "temperature": 1.5, "top_k": 20, "top_p": 0.7},
            [
                RepetitionPenaltyLogitsProcessor(3.0),
                TemperatureLogitsWarper(1.5),
                TopKLogitsWarper(20),
                TopPLogitsWarper(0.7),
            ],
        ),
    ],
)
def test_tokens_are_drawn_from_the_distribution_that_transformers_defines(settings, processors):
    model, prompt = tiny.make_model().eval(), torch.arange(4, 30)[None]
    params = SamplingParams(max_new_tokens=1, **settings)
    requests = [Request(tuple(prompt[0].tolist()), params, seed) for seed in range(4000)]

    traces = make_sampler(model, max_concurrent=4000).sample(requests)

    logits = reshaped = model(prompt).logits[:, -1].detach()
    for processor in processors:
        reshaped = processor(prompt, reshaped)
    expected = reshaped.softmax(-1)[0]
    tokens = torch.tensor([trace.token_ids[-1] for trace in traces])
    shares = tokens.bincount(minlength=tiny.VOCAB_SIZE) / 4000
    assert ((shares - expected).abs() <= 5 * (expected / 4000).sqrt()).all()
    # A policy cannot score a penalty, so then only the temperature is in what is reported.
    scored = logits / params.temperature if "repetition_penalty" in settings else reshaped
    reported = torch.tensor([trace.sampler_logprobs[-1] for trace in traces])
    torch.testing.assert_close(reported, scored[0].log_softmax(-1)[tokens])


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_stop_string_ends_the_answer_at_the_token_that_completes_it(fast_path):
    sampler = make_sampler(tiny.make_model(), fast_path=fast_path, stop_tokens=[])
    (free,) = sampler.sample([Request((5, 6), SamplingParams(max_new_tokens=20), 3)])
    stop = tiny.make_tokenizer().decode(free.completion_ids[6:9])

    (stopped,) = sampler.sample([Request((5, 6), SamplingParams(max_new_tokens=20, stop=stop), 3)])

    assert (free.finish_reason, len(free.completion_ids)) == ("length", 20)
    assert stopped.finish_reason == "stop_string"
    assert stopped.completion_ids == free.completion_ids[:9]


def test_the_stop_token_is_trained_on_and_one_in_the_prompt_is_not():
    sampler = make_sampler(tiny.make_model(), stop_tokens=range(tiny.VOCAB_SIZE))
    sampler.sync_weights(7)
    (trace,) = sampler.sample([Request((5, tiny.EOS, 6), SamplingParams(max_new_tokens=1))])
    assert trace.loss_mask == (False, False, False, True)
    assert (trace.finish_reason, trace.policy_version) == ("stop_token", 7)


def test_the_models_stored_sampling_defaults_are_ignored_and_kept():
    model = tiny.make_model()
    expected = make_sampler(model, fast_path=False).sample(make_requests())
    model.generation_config.update(repetition_penalty=5.0, suppress_tokens=list(range(30)))
    assert make_sampler(model, fast_path=False).sample(make_requests()) == expected
    assert model.generation_config.repetition_penalty == 5.0


def test_faults_are_named():
    model = tiny.make_model()
    sampler = make_sampler(model)
    assert sampler.sample([]) == []
    with pytest.raises(InputError, match="at least one token"):
        sampler.sample([Request((), SamplingParams())])
    model.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(ThinkRLError, match="not finite"):
        sampler.sample(make_requests())


@on_each_device
def test_sampling_in_bfloat16_stays_near_the_trainer(device):
    model = tiny.make_model(initializer_range=0.05).to(device)
    policy = CausalPolicy(model, compute_dtype=torch.bfloat16)
    sampler = LocalSampler(policy, tiny.make_tokenizer(), max_concurrent=5)
    batch = Batch.from_traces(sampler.sample(make_requests()))
    expected = policy.score(batch).logprobs.cpu()
    torch.testing.assert_close(batch["sampler_logprobs"], expected, atol=0.03, rtol=0)
