"""Tests that take `server` run against both the stand-in and vLLM."""

import os
from contextlib import closing

import peft
import pytest
import torch

from tests import tiny
from tests.test_integration.servers import (
    KEY,
    LONG_PROMPT,
    RealServer,
    call,
    gaps,
    nudge,
    settings,
    trained,
    wait_for,
)
from tests.test_integration.stand_in import Refusal, StandIn
from thinkrl.engine.ranks import Ranks
from thinkrl.integration.vllm_client import ServerError, WeightsLostError
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.peft.merging import merged_tensors
from thinkrl.sampling import LocalSampler, Request, SamplingParams
from thinkrl.sampling.vllm import VLLMSampler, check_server
from thinkrl.utils.errors import InputError, ThinkRLError


def open_sampler(server, model, *, config=None, **options):
    config = settings(server, **(config or {}))
    return closing(VLLMSampler(CausalPolicy(model), tiny.make_tokenizer(), config, **options))


def requests(count, prompt=LONG_PROMPT, **params):
    params = SamplingParams(**{"max_new_tokens": 6, **params})
    return [Request(prompt, params, seed) for seed in range(count)]


def trace_gaps(model, trace, temperature=1.0):
    start = trace.loss_mask.index(True)
    prompt, logprobs = trace.token_ids[:start], trace.sampler_logprobs[start:]
    return gaps(model, prompt, trace.completion_ids, logprobs, temperature)


@pytest.mark.parametrize(
    "adapter",
    [
        None,
        pytest.param(peft.LoraConfig(target_modules="all-linear"), marks=pytest.mark.exhaustive),
    ],
)
def test_traces_carry_the_policys_logprobs_after_temperature(server, adapter):
    model = trained(server, 1)
    model = peft.get_peft_model(model, adapter) if adapter else model
    with open_sampler(server, model) as sampler:
        for version in (0, 1):
            nudge(model, 10 + version)
            assert sampler.sync_weights(version)["sync/gap"] < 1e-4
            for trace in sampler.sample(requests(3, temperature=0.7)):
                assert trace.token_ids[:150] == LONG_PROMPT
                assert trace.policy_version == version
                assert trace_gaps(model, trace, 0.7).max() < 1e-3


def test_answers_end_as_they_do_in_process(server):
    model, tokenizer = trained(server, 1), tiny.make_tokenizer()
    local = LocalSampler(CausalPolicy(model), tokenizer)
    greedy = {"temperature": 0, "max_new_tokens": 12}
    asked = [requests(1, (1, token, 9), **greedy)[0] for token in range(4, 52)]
    by_reason = {trace.finish_reason: trace for trace in local.sample(asked)}
    asked = [requests(1, trace.token_ids[:3], **greedy)[0] for trace in by_reason.values()]
    full = by_reason["length"]
    prompt, stop = full.token_ids[:3], tokenizer.decode(full.completion_ids[2:4])
    asked += requests(1, prompt, stop=stop, **greedy)
    asked += requests(1, prompt, stop=("!", "@", "#", "$", stop), **greedy)
    asked += requests(1, prompt, repetition_penalty=1.5, **greedy)
    expected = local.sample(asked)
    assert {trace.finish_reason for trace in expected} == {"length", "stop_token", "stop_string"}
    with open_sampler(server, model, max_concurrent=2) as sampler:
        sampler.sync_weights(0)
        for trace, twin in zip(sampler.sample(asked), expected, strict=True):
            assert (trace.token_ids, trace.finish_reason) == (twin.token_ids, twin.finish_reason)


@pytest.mark.parametrize(
    "cut", [{"top_k": 1}, pytest.param({"top_p": 0.01}, marks=pytest.mark.exhaustive)]
)
def test_logprobs_are_those_of_the_truncated_distribution(server, cut):
    with open_sampler(server, trained(server, 1)) as sampler:
        sampler.sync_weights(0)
        trace, greedy = sampler.sample(requests(1, **cut) + requests(1, temperature=0))
        (penalised,) = sampler.sample(requests(1, repetition_penalty=2))
    assert trace.token_ids == greedy.token_ids
    assert (set(trace.sampler_logprobs), penalised.sampler_logprobs) == ({0}, None)


def test_answers_in_flight_survive_updates_and_see_only_whole_weights(server, background):
    model, versions = trained(server, 1), [trained(server, 1), trained(server, 2)]
    with open_sampler(server, model) as sampler:
        sampler.sync_weights(0)
        pending = [background(sampler.sample, requests(2, max_new_tokens=60)) for _ in range(2)]
        for version in range(1, 4):
            model.load_state_dict(versions[version % 2].state_dict())
            sampler.sync_weights(version)
        for trace in (trace for future in pending for trace in future.result(60)):
            to_each = torch.stack([trace_gaps(weights, trace) for weights in versions])
            assert to_each.min(0).values.max() < 1e-3


def test_a_trace_has_the_version_from_when_it_was_asked_for(stand_in, background):
    model = trained(stand_in, 1)
    with open_sampler(stand_in, model, max_concurrent=1) as sampler:
        sampler.sync_weights(7)
        call(stand_in, "POST", "/pause?mode=keep")
        pending = background(sampler.sample, requests(1))
        wait_for(lambda: stand_in.engine.running)
        nudge(model, 2)
        sampler.sync_weights(8)
        (trace,) = pending.result(60)
    assert trace.policy_version == 7
    assert trace_gaps(model, trace).max() < 1e-3


@pytest.mark.parametrize(
    "missed",
    [
        pytest.param("lm_head.weight", marks=pytest.mark.exhaustive),
        "model.layers.1.self_attn.q_proj.weight",
    ],
)
def test_the_probe_notices_a_stale_tensor(server, monkeypatch, missed):
    stale = trained(server, 2).state_dict()[missed]

    def faulty(model, **options):
        return ((n, stale if n == missed else t) for n, t in merged_tensors(model, **options))

    monkeypatch.setattr("thinkrl.sampling.vllm.merged_tensors", faulty)
    with (
        open_sampler(server, trained(server, 1)) as sampler,
        pytest.raises(ThinkRLError, match="differ from the trainer's"),
    ):
        sampler.sync_weights(0)


def test_the_probe_notices_a_stale_prefix_cache(stand_in):
    stand_in.settings["keeps_cache"] = True
    model = trained(stand_in, 1)
    with open_sampler(stand_in, model) as sampler:
        sampler.sync_weights(0)
        nudge(model, 2)
        with pytest.raises(ThinkRLError, match="differ from the trainer's"):
            sampler.sync_weights(1)


def test_a_bfloat16_server_passes_unless_the_limit_is_lowered(served_dir):
    with StandIn(served_dir, dtype="bfloat16") as server:
        with open_sampler(server, trained(server, 1)) as sampler:
            assert sampler.sync_weights(0)["sync/gap"] > 1e-3
        with (
            open_sampler(server, trained(server, 1), config={"max_gap": 1e-3}) as sampler,
            pytest.raises(ThinkRLError, match=r"rollout\.vllm\.max_gap"),
        ):
            sampler.sync_weights(0)


@pytest.mark.parametrize("architecture", ["mixtral", "llama"], ids=["fused experts", "tied head"])
def test_a_server_on_a_gpu_gets_exactly_the_checkpoints_tensors(tmp_path, architecture):
    with (
        StandIn(tiny.save_model(tmp_path, architecture), device="cuda") as server,
        open_sampler(server, trained(server, 1)) as sampler,
    ):
        assert sampler.sync_weights(0)["sync/max_gap"] < 1e-3


@pytest.mark.parametrize(
    "path",
    [
        pytest.param("/pause", marks=pytest.mark.exhaustive),
        "/update_weights",
        pytest.param("/resume", marks=pytest.mark.exhaustive),
        pytest.param("/v1/completions", marks=pytest.mark.exhaustive),
    ],
)
def test_a_sync_survives_a_restart_at_any_point(stand_in, path):
    restarts = [stand_in.restart]
    stand_in.before[path] = lambda: restarts and restarts.pop()()
    with open_sampler(stand_in, trained(stand_in, 1)) as sampler:
        assert sampler.sync_weights(0)["sync/max_gap"] < 1e-3
    assert not restarts


def test_the_main_rank_joins_every_gather_even_if_sending_fails(stand_in):
    class MainOfTwo(Ranks):
        def on_main(self, work, phase):
            return work()

    def refuse():
        raise Refusal(500, "out of memory")

    stand_in.before["/update_weights"] = refuse
    model, gathered = trained(stand_in, 1), []
    options = {"ranks": MainOfTwo(0, 2), "whole": lambda weight: gathered.append(weight) or weight}
    with (
        open_sampler(stand_in, model, config={"retries": 1, "timeout": 5}, **options) as sampler,
        pytest.raises(ServerError, match="out of memory"),
    ):
        sampler.sync_weights(0)
    assert len(gathered) == 2 * len(model.state_dict())


def test_the_servers_own_weights_are_never_taken_for_the_policys(stand_in):
    with open_sampler(stand_in, trained(stand_in, 1)) as sampler, pytest.raises(WeightsLostError):
        sampler.sample(requests(1))


def test_the_check_compares_the_context(server):
    check_server(settings(server), 256)
    with pytest.raises(InputError, match="--max-model-len"):
        check_server(settings(server), 257)


@pytest.mark.parametrize(
    ("started", "config", "message"),
    [
        ({"dev_mode": False}, {}, "lacks the route /server_info.*thinkrl serve"),
        ({"backend": None}, {}, "neither NCCL nor gloo"),
        ({"logprobs_mode": "raw_logprobs"}, {}, "ignore the temperature"),
        ({}, {"transport": "nccl"}, "takes weights over gloo"),
        ({"backend": "nccl"}, {}, "no GPU.*--transport gloo"),
    ],
)
def test_the_check_names_a_wrong_start(stand_in, monkeypatch, started, config, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    stand_in.settings.update(started)
    with pytest.raises(InputError, match=message):
        check_server(settings(stand_in, **config))


def test_the_check_notices_a_wrong_key_though_the_control_routes_are_open(served_dir):
    with (
        StandIn(served_dir, key=KEY[::-1], guarded=False) as server,
        pytest.raises(InputError, match="refused the API key"),
    ):
        check_server(settings(server))


def test_the_check_waits_for_a_server_that_is_starting(stand_in, background, caplog):
    stand_in.stop()
    with pytest.raises(InputError, match=r"unreachable.*thinkrl serve"):
        check_server(settings(stand_in, startup_timeout=0.3))
    caplog.clear()
    caplog.set_level("INFO", "thinkrl")
    checked = background(check_server, settings(stand_in))
    wait_for(lambda: "is not up" in caplog.text)
    stand_in.start()
    checked.result(60)


@pytest.mark.gpu
@pytest.mark.requires_vllm
def test_weights_cross_from_gpu_to_gpu_over_nccl(served_dir, tmp_path):
    pytest.importorskip("vllm")
    if torch.cuda.device_count() < 2 or not os.environ.get("THINKRL_TEST_VLLM"):
        pytest.skip("needs two GPUs, and THINKRL_TEST_VLLM")
    second = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[1]
    with RealServer(served_dir, tmp_path / "log", "nccl", CUDA_VISIBLE_DEVICES=second) as server:
        server.wait_until_up()
        model = trained(server, 1).cuda()
        with open_sampler(server, model) as sampler:
            for version in (0, 1):
                nudge(model, 10 + version)
                sampler.sync_weights(version)
                assert trace_gaps(model, *sampler.sample(requests(1))).max() < 1e-2
