"""Router replay, against routers that are written out by hand and given their experts."""

import copy
from functools import partial

import numpy as np
import peft
import pytest
import torch
import yaml

import thinkrl
from tests import tiny
from tests.devices import GPU, counting_syncs, on_each_device
from tests.test_models.cases import few
from tests.test_models.test_experts.mixtures import (
    MIXTURES,
    make_mixture,
    padded_logprobs,
    save_mixture,
)
from tests.test_models.test_experts.test_runs import run_of
from thinkrl.data import Batch
from thinkrl.models import CausalPolicy
from thinkrl.models.experts.tally import ROW_NUMBERS, Tally
from thinkrl.sampling import LocalSampler, Request, SamplingParams

ROWS = Batch.from_mapping(tiny.grouped_rows(num_groups=2, group_size=2))


def qwen3(router, logits, chosen):
    return logits.softmax(-1).gather(1, chosen)


def gpt_oss(router, logits, chosen):
    return logits.gather(1, chosen).softmax(-1)


def deepseek_v3(router, logits, chosen):
    weights = logits.sigmoid().gather(1, chosen)
    return weights / weights.sum(1, keepdim=True) * router.routed_scaling_factor


def deepseek_v2(router, logits, chosen):
    return logits.softmax(-1).gather(1, chosen) * router.routed_scaling_factor


WEIGHTS = {
    "qwen3_moe": qwen3,
    "gpt_oss": gpt_oss,
    "deepseek_v3": deepseek_v3,
    "deepseek_v2": deepseek_v2,
}


def make(name):
    if name != "deepseek_v2":
        return make_mixture(name)
    # Unlike its successor, it takes its weights from the scores that it has masked by group.
    settings = MIXTURES["deepseek_v3"] | {"topk_method": "group_limited_greedy"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(MIXTURES, name, settings)
        return make_mixture(name)


def routers_of(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


def made_up_choices(rows, num_layers):
    """They follow from token and position, as rows that share a prefix must agree. Some are -1."""
    key = rows["input_ids"] + torch.arange(rows["input_ids"].shape[1])
    key = key[..., None] + 3 * torch.arange(num_layers)
    choices = torch.stack([key % 4, (key + 1 + key // 4 % 3) % 4], -1)
    is_reported = (rows["input_ids"] % 5 > 0) & rows["attention_mask"].bool()
    return choices.masked_fill(~is_reported[..., None, None], -1).to(torch.int8)


def forced(model, weigh, choices):
    """Return a copy with those experts, and a list that gets `[B, T]`: where it would differ."""
    model, differing = copy.deepcopy(model), []

    def route(router, own_forward, given, states):
        logits = states.flatten(0, -2) @ router.weight.T + getattr(router, "bias", 0)
        own = own_forward(states)[2]
        chosen = torch.where(given < 0, own, given)
        pairs = zip(own.tolist(), chosen.tolist(), strict=True)
        differing.append(torch.tensor([set(a) != set(b) for a, b in pairs]).view(choices.shape[:2]))
        return logits, weigh(router, logits, chosen), chosen

    for layer, router in enumerate(routers_of(model)):
        router.forward = partial(route, router, router.forward, choices[:, :, layer].flatten(0, 1))
    return model, differing


def replaying(model, **options):
    policy = CausalPolicy(model, **options)
    policy.mixture.replay.turn_on()
    return policy


@pytest.mark.parametrize(("fast_path", "checkpointing"), [(True, True), (False, False)])
@pytest.mark.parametrize("name", WEIGHTS)
def test_logprobs_gradients_and_the_metric_are_those_of_forced_experts(
    name, fast_path, checkpointing
):
    model = make(name)
    choices = made_up_choices(ROWS, len(routers_of(model)))
    oracle, differing = forced(model, WEIGHTS[name], choices)
    expected = padded_logprobs(oracle, ROWS)
    policy = replaying(model, fast_path=fast_path, activation_checkpointing=checkpointing)
    rows = ROWS.with_columns(routed_experts=choices, **{ROW_NUMBERS: torch.arange(ROWS.num_rows)})

    with policy.mixture.tallying(tally := Tally()):
        actual = policy.score(rows).logprobs
        gradient = tiny.gradient_of(actual.sum(), model)

    assert policy.is_fast_for(64) == fast_path
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    tiny.assert_same_direction(gradient, tiny.gradient_of(expected.sum(), oracle))
    share = torch.stack(differing).sum() / (choices[..., 0] >= 0).sum()
    metrics = Tally.total([tally.on_the_host()] * 2).load_metrics()
    assert 0.5 < metrics["experts/routing_mismatch"] == pytest.approx(float(share))


def test_only_a_policy_that_was_told_to_replays():
    policy = CausalPolicy(model := make("qwen3_moe"))
    reference = policy.frozen_copy()
    policy.mixture.replay.turn_on()
    rows = ROWS.with_columns(routed_experts=made_up_choices(ROWS, 2))
    for scores in (reference.score(rows), policy.score(ROWS)):
        torch.testing.assert_close(scores.logprobs, padded_logprobs(model, ROWS), atol=1e-4, rtol=0)


def by_sorting(router, states):
    logits = states.flatten(0, -2) @ router.weight.T
    weights, chosen = logits.softmax(-1).sort(descending=True)
    return logits, weights[:, :2], chosen[:, :2]


def renumbering(router, states):
    logits, weights, chosen = type(router).forward(router, states)
    return logits, weights, 3 - chosen


@pytest.mark.parametrize("forward", [by_sorting, renumbering])
def test_a_router_that_cannot_be_replayed_is_reported_once(forward, caplog):
    for router in routers_of(model := make("qwen3_moe")):
        router.forward = partial(forward, router)
    policy, rows = replaying(model), ROWS.with_columns(routed_experts=made_up_choices(ROWS, 2))
    policy.score(rows)
    actual = policy.score(rows).logprobs
    torch.testing.assert_close(actual, padded_logprobs(model, ROWS), atol=1e-4, rtol=0)
    assert caplog.text.count("Router replay does not") == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize("name", sorted(MIXTURES.keys() - {"jetmoe", "llama4_text"}))
def test_every_mixture_is_replayed_alike_on_both_paths(name, adapter, caplog):
    model = make(name)
    if adapter:
        targets = ["gate.weight", "router.weight", "experts.down_proj"]
        lora = peft.LoraConfig(
            target_modules=[], target_parameters=targets, init_lora_weights=False
        )
        model = peft.get_peft_model(model, lora)
    fast, plain = replaying(model, activation_checkpointing=True), replaying(model, fast_path=False)
    rows = ROWS.with_columns(routed_experts=made_up_choices(ROWS, len(fast.mixture.replay.layers)))
    scores = [policy.score(rows).logprobs for policy in (fast, plain)]
    torch.testing.assert_close(*scores, atol=1e-4, rtol=1e-4)
    tiny.assert_same_direction(*(tiny.gradient_of(own.sum(), model) for own in scores))
    assert (scores[0] - fast.score(ROWS).logprobs).abs().max() > 0.01
    assert "Router replay" not in caplog.text


@torch.no_grad()
def own_choices(model, tokens):
    """`[T, layers, k]`, sorted, from transformers alone."""
    seen = []
    hooks = [
        r.register_forward_hook(lambda _, __, out: seen.append(out[2])) for r in routers_of(model)
    ]
    model(torch.tensor([tokens], device=model.device))
    for hook in hooks:
        hook.remove()
    return torch.stack(seen, 1).sort().values.cpu().numpy()


@on_each_device
@pytest.mark.parametrize(
    "name", few(["deepseek_v3", "qwen3_moe", "gpt_oss", "qwen3_5_moe_text"], "qwen3_moe")
)
def test_the_local_sampler_reports_the_experts_of_every_token_but_the_last(name, device):
    model = make(name).to(device)
    sampler = LocalSampler(
        replaying(model),
        tiny.make_tokenizer(),
        stop_tokens=range(8),
        max_concurrent=3,
        max_tokens=8,
    )
    params = SamplingParams(max_new_tokens=12)
    prompts = [tuple(range(9, 20)), tuple(range(9, 20)), (9, 10, 30), (40,)]
    first = sampler.sample([Request(prompt, params, seed) for seed, prompt in enumerate(prompts)])
    # These go on from the cache.
    later = sampler.sample([Request((*trace.token_ids, 21, 22), params) for trace in first[:2]])

    for trace in (*first, *later):
        expected = own_choices(model, trace.token_ids)
        np.testing.assert_array_equal(np.sort(trace.routed_experts[:-1]), expected[:-1])
        assert (trace.routed_experts[-1] == -1).all()


@pytest.mark.gpu
def test_replayed_graphs_report_experts_without_a_wait_for_each_token():
    model, calls = make("qwen3_moe").to(GPU), []
    # In float32, a grouped matmul would wait for the device.
    model.set_experts_implementation("batched_mm")
    requests = [Request((9, 10, n), SamplingParams(max_new_tokens=17)) for n in (11, 12)]

    def sample(policy):
        sampler = LocalSampler(policy, tiny.make_tokenizer(), stop_tokens=[])
        hook = model.model.norm.register_forward_hook(lambda *_: calls.append(None))
        with hook, counting_syncs() as syncs:
            return sampler.sample(requests), syncs.count()

    _, without = sample(CausalPolicy(model))
    traces, with_experts = sample(replaying(model))

    assert len(calls) < 16
    # Two for the prefill, and one for all 16 decoding passes.
    assert with_experts - without <= 3
    for trace in traces:
        expected = own_choices(model, trace.token_ids)
        np.testing.assert_array_equal(np.sort(trace.routed_experts[:-1]), expected[:-1])


def test_a_run_replays_unless_it_began_without(tmp_path):
    run, name = tmp_path / "run", "experts/routing_mismatch"
    config = run_of(save_mixture(tmp_path / "model", "qwen3_moe"), run, "grpo")
    config["algorithm"]["epochs"] = 2
    assert 0 < thinkrl.train(config, progress=False).metrics[-1][name] < 0.5

    stored = yaml.safe_load((run / "config.yaml").read_text())
    del stored["rollout"]["router_replay"]
    (run / "config.yaml").write_text(yaml.safe_dump(stored))
    config["train"]["steps"] = 2
    last = thinkrl.train(config, resume=True, progress=False).metrics[-1]
    assert last["step"] == 2
    assert "experts/max_load" in last
    assert name not in last
