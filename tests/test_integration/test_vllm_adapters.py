"""Under LoRA a server is sent the adapter alone, and merged weights where that is not exact."""

import peft
import pytest
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.test_integration.servers import KEY, call, nudge, trained, wait_for
from tests.test_integration.stand_in import Refusal, StandIn
from tests.test_integration.test_vllm_sampler import open_sampler, requests, trace_gaps
from thinkrl.integration.vllm_client import WeightsLostError
from thinkrl.peft.lora_factors import why_not_plain_lora
from thinkrl.utils.errors import ThinkRLError

LOAD = "/v1/load_lora_adapter"


@pytest.fixture
def server(served_dir, scratch, caplog):
    caplog.set_level("INFO", "thinkrl")
    with StandIn(served_dir, key=KEY, max_lora_rank=8) as server:
        yield server


def adapted(server, **options):
    """Its base is not the one that the server has loaded."""
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", **options})
    return nudge(peft.get_peft_model(trained(server, 1), config), 2)


def count(server, path):
    return [sent for sent, _ in server.requests].count(path)


def assert_samples_from(model, sampler, version):
    assert sampler.sync_weights(version)["sync/max_gap"] < 1e-3
    (trace,) = sampler.sample(requests(1, max_new_tokens=2))
    assert trace.policy_version == version
    assert trace_gaps(model, trace).max() < 1e-3


def test_the_base_is_sent_once_and_then_only_the_adapter(server, scratch, caplog):
    server.settings["keeps_cache"] = True
    patterns = {"rank_pattern": {"q_proj": 8}, "alpha_pattern": {"v_proj": 3}}
    model = adapted(server, use_rslora=True, **patterns)
    with open_sampler(server, model) as sampler:
        for version in (0, 1):
            assert_samples_from(nudge(model, 10 + version), sampler, version)
        assert count(server, "/start_weight_update") == 1
        assert len([*scratch.iterdir()]) == 1
    assert caplog.text.count("vLLM is sent only the adapter") == 1
    assert not server.engine.adapters
    assert not [*scratch.iterdir()]


@pytest.mark.exhaustive
def test_a_restarted_server_gets_the_base_again(server):
    model = adapted(server)
    with open_sampler(server, model, config={"retries": 0}) as sampler:
        sampler.sync_weights(0)
        server.restart()
        with pytest.raises(WeightsLostError):
            sampler.sample(requests(1))
        assert_samples_from(model, sampler, 0)
    assert count(server, "/start_weight_update") == 2


@pytest.mark.exhaustive
def test_a_restart_while_loading_is_no_refusal(server, caplog):
    restarts = [server.restart]
    server.before[LOAD] = lambda: restarts and restarts.pop()()
    model = adapted(server)
    with open_sampler(server, model) as sampler:
        assert_samples_from(model, sampler, 0)
    assert "merged" not in caplog.text


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_refused", [False, True])
def test_answers_in_flight_go_on_with_the_new_weights(server, background, is_refused):
    model = adapted(server)
    with open_sampler(server, model) as sampler:
        sampler.sync_weights(0)
        call(server, "POST", "/pause?mode=keep")
        pending = background(sampler.sample, requests(1))
        wait_for(lambda: server.engine.running)
        if is_refused:
            server.before[LOAD] = refuse
        nudge(model, 3)
        sampler.sync_weights(1)
        assert trace_gaps(model, *pending.result(60)).max() < 1e-3


def refuse():
    raise Refusal(404, "No adapter found for that path")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("unseen folder", "No adapter found"),
        ("unknown names", "they have no effect"),
        pytest.param("low limit", "--enable-lora --max-lora-rank 8", marks=pytest.mark.exhaustive),
    ],
)
def test_an_adapter_that_the_server_cannot_apply_is_merged(server, caplog, fault, reason):
    # A new adapter changes nothing, so the probe alone would pass a server that ignores it.
    model = peft.get_peft_model(trained(server, 1), peft.LoraConfig(r=4))
    server.before = {LOAD: refuse} if fault == "unseen folder" else {}
    server.settings |= {
        "unknown names": {"lora_prefix": "language_model."},
        "low limit": {"max_lora_rank": 1},
    }.get(fault, {})
    with open_sampler(server, model) as sampler:
        sampler.sync_weights(0)
        assert reason in caplog.text
        assert "vLLM is sent merged weights" in caplog.text
        num_loads = count(server, LOAD)
        assert_samples_from(nudge(model, 2), sampler, 1)
    assert count(server, LOAD) == num_loads


def test_the_probe_notices_a_stale_adapter(server, caplog):
    model = adapted(server)
    with open_sampler(server, model) as sampler:
        sampler.sync_weights(0)
        server.engine.post_v1_load_lora_adapter = lambda **_: b"Success"
        assert_samples_from(nudge(model, 3), sampler, 1)
    assert "has failed the probe" in caplog.text


@pytest.mark.exhaustive
def test_a_gap_that_merging_does_not_close_stops_the_run(server):
    with (
        open_sampler(server, adapted(server), logprobs=lambda b: b["sampler_logprobs"] + 1) as one,
        pytest.raises(ThinkRLError, match="differ from the trainer's"),
    ):
        one.sync_weights(0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("architecture", "config", "reason"),
    [
        ("llama", peft.LoraConfig(use_dora=True), "DoRA"),
        ("llama", peft.LoraConfig(bias="all"), "biases"),
        ("llama", peft.LoraConfig(modules_to_save=["norm"]), "whole layers"),
        ("llama", peft.LoraConfig(target_modules=["lm_head"]), "lm_head"),
        ("llama", peft.LoraConfig(target_modules=["embed_tokens"]), "embed_tokens"),
        ("llama", peft.IA3Config(), "IA3"),
        ("mixtral", peft.LoraConfig(target_modules=[], target_parameters=["down_proj"]), "experts"),
    ],
)
def test_what_two_matrices_cannot_say_is_named(tmp_path, architecture, config, reason):
    base = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path, architecture))
    assert reason in why_not_plain_lora(peft.get_peft_model(base, config))
