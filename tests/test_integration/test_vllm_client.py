"""Tests that take `server` run against both the stand-in and vLLM."""

import os
import pickle
import socket
import subprocess
import sys
import threading
from itertools import islice

import pytest
from transformers import AutoModelForCausalLM

from tests.test_integration.servers import (
    KEY,
    LONG_PROMPT,
    call,
    free_port,
    gaps,
    settings,
    trained,
    wait_for,
)
from tests.test_integration.stand_in import Refusal
from thinkrl.integration.vllm_client import (
    Prompt,
    ServerError,
    VLLMClient,
    VLLMConfig,
    WeightsLostError,
)
from thinkrl.utils.errors import InputError, ThinkRLError

PROMPT = Prompt(LONG_PROMPT, max_new_tokens=6, temperature=0.7, stop_tokens=(), seed=1)

DYING_TRAINER = """
import os, sys
from safetensors.torch import load_file
from thinkrl.integration.vllm_client import VLLMClient, VLLMConfig

def tensors():
    for name, tensor in load_file(sys.argv[3] + "/model.safetensors").items():
        yield name, tensor
        if "k_proj" in name:
            os._exit(9)

config = VLLMConfig(url=sys.argv[1], bridge_port=int(sys.argv[2]), bucket_mb=1e-6)
VLLMClient(config).update_weights(tensors())
"""


@pytest.fixture
def client(server):
    with VLLMClient(settings(server)) as client:
        yield client


def send(client, model, version=0):
    client.update_weights(model.state_dict().items(), version)
    return model


def gap(model, answer):
    return gaps(model, LONG_PROMPT, answer.token_ids, answer.logprobs, PROMPT.temperature).max()


def once(action):
    pending = [action]
    return lambda: pending and pending.pop()()


def refuse():
    raise Refusal(503, "overloaded")


def test_each_update_is_sampled_from_despite_the_prefix_cache(server, client):
    for version in (3, 4):
        model = send(client, trained(server, version), version)
        (answer,) = client.generate([PROMPT])
        assert (len(answer.token_ids), answer.finish_reason) == (6, "length")
        assert answer.policy_version == version
        assert gap(model, answer) < 1e-3 < gap(trained(server, version - 1), answer)


def test_an_answer_depends_on_its_seed_and_not_on_its_neighbours(client):
    prompts = [
        Prompt((5, 6), max_new_tokens=12, stop_tokens=(), seed=seed)
        for seed in (7, 8, 2**63 - 1, 7)
    ]
    answers = [answer.token_ids for answer in client.generate(prompts)]
    assert len(set(answers)) == 3
    assert answers[0] == answers[3] == client.generate(prompts[:1])[0].token_ids


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (Prompt(LONG_PROMPT, max_new_tokens=107), "257 tokens.*context is 256.*--max-model-len"),
        (Prompt(()), "at least one token"),
        (Prompt((5,), max_new_tokens=2, temperature=0.001), "temperature 0.001"),
        (Prompt((10**6,), max_new_tokens=2), "400 while sampling.*vocabulary"),
    ],
)
def test_a_prompt_that_would_not_be_answered_as_asked_is_refused(client, prompt, message):
    with pytest.raises(InputError, match=message):
        client.generate([prompt])


def test_an_aborted_answer_is_asked_for_again(server, client, background):
    model = send(client, trained(server, 1))
    call(server, "POST", "/pause?mode=keep")
    answers = background(client.generate, [PROMPT])
    wait_for(lambda: call(server, "POST", "/abort_requests").json()["aborted"])
    call(server, "POST", "/resume")
    (answer,) = answers.result(60)
    assert len(answer.token_ids) == 6
    assert gap(model, answer) < 1e-3


def test_a_failed_update_is_not_sampled_from_and_the_next_one_repairs_it(server, client):
    tensors = [*islice(trained(server, 1).state_dict().items(), 3)]
    with pytest.raises(ServerError, match=r"500 while receiving weights.*base_model"):
        client.update_weights([*tensors, ("base_model.lora_A.weight", tensors[0][1])])
    with pytest.raises(WeightsLostError):
        client.generate([PROMPT])
    model = send(client, trained(server, 2))
    assert gap(model, *client.generate([PROMPT])) < 1e-3


@pytest.mark.integration
def test_a_new_trainer_attaches_after_one_died_in_an_update(server):
    port = free_port()
    arguments = [DYING_TRAINER, server.url, str(port), str(server.folder)]
    assert subprocess.run([sys.executable, "-c", *arguments], check=False).returncode == 9
    assert call(server, "GET", "/is_paused").json()["is_paused"]
    # Not even a server that someone has resumed is sampled from.
    call(server, "POST", "/resume")
    with (
        VLLMClient(settings(server, timeout=2)) as bystander,
        pytest.raises(ThinkRLError, match="middle of a weight update"),
    ):
        bystander.generate([PROMPT])
    with VLLMClient(settings(server, bridge_port=port)) as client:
        model = send(client, trained(server, 1))
        assert gap(model, *client.generate([PROMPT])) < 1e-3


def test_a_restarted_server_does_not_pass_as_synced(server, client):
    model = send(client, trained(server, 1))
    server.restart()
    with pytest.raises(WeightsLostError, match="restarted") as caught:
        client.generate([PROMPT])
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    send(client, model)
    assert gap(model, *client.generate([PROMPT])) < 1e-3


def test_another_trainers_weights_do_not_pass_even_under_the_same_version(server, client):
    send(client, trained(server, 1), version=5)
    with VLLMClient(settings(server)) as other:
        model = send(other, trained(server, 2), version=5)
        with pytest.raises(WeightsLostError):
            client.generate([PROMPT])
        client.close()
        send(other, model, version=6)
        assert gap(model, *other.generate([PROMPT])) < 1e-3


def test_closing_ends_a_call_in_flight(server, client, background):
    call(server, "POST", "/pause?mode=keep")
    answers = background(client.generate, [PROMPT] * 3)
    with pytest.raises(TimeoutError):
        answers.result(0.3)
    client.close()
    with pytest.raises(ThinkRLError, match="closed"):
        answers.result(60)
    call(server, "POST", "/resume")


def test_every_route_but_health_needs_the_key(server, monkeypatch):
    assert call(server, "GET", "/health", key=None).status_code == 200
    for method, path in [("POST", "/pause"), ("GET", "/weight_info"), ("GET", "/v1/models")]:
        assert call(server, method, path, key=None).status_code == 401
    monkeypatch.setenv("VLLM_API_KEY", "another-key")
    with VLLMClient(settings(server)) as client, pytest.raises(InputError) as caught:
        client.generate([PROMPT])
    assert "VLLM_API_KEY" in str(caught.value)
    assert "another-key" not in str(caught.value)


def test_answers_from_between_a_restart_and_the_next_update_are_dropped(stand_in, background):
    """When the answers are in, the server holds the right weights again."""
    model, arrived, updated = trained(stand_in, 1), threading.Event(), threading.Event()
    with VLLMClient(settings(stand_in)) as client:
        send(client, model)

        def restart_unseen():
            stand_in.engine.label = "default"
            arrived.set()
            updated.wait(60)

        stand_in.before["/v1/completions"] = once(restart_unseen)
        answers = background(client.generate, [PROMPT])
        arrived.wait(60)
        send(client, model, version=1)
        updated.set()
        assert answers.result(60)[0].policy_version == 1
    assert [path for path, _ in stand_in.requests].count("/v1/completions") == 2


def test_a_restart_just_after_the_weights_were_checked_is_noticed(stand_in):
    with VLLMClient(settings(stand_in)) as client:
        send(client, trained(stand_in, 1))
        stand_in.before["/v1/completions"] = lambda: setattr(stand_in.engine, "label", "default")
        with pytest.raises(WeightsLostError):
            client.generate([PROMPT])


def test_failed_requests_are_retried_a_limited_number_of_times(stand_in):
    model = AutoModelForCausalLM.from_pretrained(stand_in.folder)
    with VLLMClient(settings(stand_in, retries=1)) as client:
        stand_in.before["/v1/completions"] = once(refuse)
        assert all(gap(model, answer) < 1e-3 for answer in client.generate([PROMPT] * 3))
        stand_in.before["/v1/completions"] = refuse
        stand_in.requests.clear()
        with pytest.raises(ServerError, match="503 while sampling: overloaded"):
            client.generate([PROMPT])
    assert [path for path, _ in stand_in.requests].count("/v1/completions") == 2


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/health", "starting.*startup_timeout"),
        pytest.param(
            "/init_weight_transfer_engine",
            "joining the weight bridge at 127.0.0.1:",
            marks=pytest.mark.exhaustive,
        ),
        ("/update_weights", "receiving weights"),
        ("/v1/completions", "sampling.*sample_timeout"),
    ],
)
def test_a_server_that_never_replies_is_given_up_on_by_phase(stand_in, path, message):
    released, model = threading.Event(), trained(stand_in, 1)
    stand_in.before[path] = lambda: released.wait(60) and refuse()
    config = settings(stand_in, timeout=2, sample_timeout=0.2, startup_timeout=2, retries=0)

    def use(client):
        send(client, model)
        client.generate([PROMPT])

    with VLLMClient(config) as client, pytest.raises(ThinkRLError, match=message):
        use(client)
    released.set()


def test_the_bridge_is_on_loopback_and_names_a_port_that_is_taken(stand_in):
    model = trained(stand_in, 1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config = settings(stand_in, bridge_port=taken.getsockname()[1])
        with VLLMClient(config) as client, pytest.raises(InputError, match=r"\.bridge_port"):
            send(client, model)
    with VLLMClient(config) as client:
        send(client, model)
    meeting = dict(stand_in.requests)["/init_weight_transfer_engine"]["init_info"]
    assert (meeting["master_address"], meeting["master_port"]) == ("127.0.0.1", config.bridge_port)


def test_weights_are_read_only_a_bucket_ahead(stand_in):
    unsent = []

    def tensors():
        for count, item in enumerate(trained(stand_in, 1).state_dict().items()):
            updates = [body for path, body in stand_in.requests if path == "/update_weights"]
            unsent.append(count - sum(len(body["update_info"]["names"]) for body in updates))
            yield item

    with VLLMClient(settings(stand_in, bucket_mb=1e-6)) as client:
        client.update_weights(tensors())
    assert unsent == [0] * 21


def test_a_key_that_cannot_be_sent_is_not_shown(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", f"{KEY}\n")
    with pytest.raises(InputError, match="VLLM_API_KEY") as caught:
        VLLMClient()
    assert KEY not in str(caught.value)


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "http://me:secret@127.0.0.1", "http://a:b"])
def test_a_faulty_url_is_refused(url):
    with pytest.raises(InputError, match=r"rollout\.vllm\.url") as caught:
        VLLMConfig.parse({"url": url}, "rollout.vllm")
    assert "secret" not in str(caught.value)


def test_a_key_that_the_server_repeats_is_masked(stand_in):
    def repeat_it():
        raise Refusal(400, f"got {os.environ['VLLM_API_KEY']}")

    with VLLMClient(settings(stand_in)) as client:
        stand_in.before["/v1/completions"] = repeat_it
        with pytest.raises(InputError, match=r"while sampling: got \[key\]\.$"):
            client.generate([PROMPT])
