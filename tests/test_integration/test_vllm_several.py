"""Several servers, and a server with several data-parallel engines."""

import threading
from collections import Counter, defaultdict
from concurrent.futures import Future
from contextlib import ExitStack

import pytest

import thinkrl
from tests.test_integration.servers import KEY, gaps, settings, trained, wait_for
from tests.test_integration.stand_in import StandIn
from tests.test_integration.test_vllm_sampler import open_sampler
from thinkrl.integration.vllm.balancer import Balancer
from thinkrl.integration.vllm_client import Prompt, VLLMClient, VLLMConfig, WeightsLostError
from thinkrl.sampling.vllm import check_server
from thinkrl.utils.errors import InputError, ThinkRLError

SYSTEM = tuple(range(4, 44))


@pytest.fixture
def servers(served_dir):
    """Three engines in all."""
    with ExitStack() as stack:
        yield [stack.enter_context(StandIn(served_dir, key=KEY, num_engines=n)) for n in (1, 2)]


def both(servers, **changes):
    return settings(servers[0], url=[server.url for server in servers], bucket_mb=1, **changes)


def prompt(*tokens, **options):
    return Prompt((*SYSTEM, *tokens), max_new_tokens=1, **options)


def places(servers):
    """By the token after the system prompt, the servers and ranks that were asked."""
    asked = defaultdict(set)
    for number, server in enumerate(servers):
        for rank, arguments in server.sampled:
            asked[arguments["prompt"][len(SYSTEM)]].add((number, rank))
    return asked


def test_groups_share_the_engines_and_stay_on_theirs(servers):
    model, release = trained(servers[0], 1), threading.Event()
    first_turns = [prompt(task, seed=seed) for task in range(4, 10) for seed in range(2)]

    def hold_until_all_have_come():
        if sum(len(server.sampled) for server in servers) >= len(first_turns):
            release.set()
        release.wait(60)

    for server in servers:
        server.before["/v1/completions"] = hold_until_all_have_come
    with VLLMClient(both(servers)) as client:
        client.update_weights(iter(model.state_dict().items()))
        for asked, answer in zip(first_turns, client.generate(first_turns), strict=True):
            assert gaps(model, asked.token_ids, answer.token_ids, answer.logprobs).max() < 1e-3
        for task in (9, 8, 4):
            client.generate([prompt(task, 20, 21)])
    homes = Counter(home for own in places(servers).values() for home in own)
    assert homes == {(0, None): 2, (1, "0"): 2, (1, "1"): 2}


def test_a_slow_server_is_given_only_what_it_has_room_for(servers, background):
    release = threading.Event()
    servers[0].before["/v1/completions"] = lambda: release.wait(60)
    with VLLMClient(both(servers), max_concurrent=2) as client:
        answers = background(client.generate, [prompt(task) for task in range(4, 14)])
        wait_for(lambda: len(servers[1].sampled) >= 8)
        release.set()
        assert len(answers.result(60)) == 10
    assert len(servers[0].sampled) <= 2


def test_numbered_groups_hold_whatever_their_tokens():
    balancer = Balancer("abc", 8)

    def place(*prompts):
        engines = {}
        for engine, indices in balancer.place(dict(enumerate(prompts))):
            engines |= dict.fromkeys(indices, engine)
            balancer.track(engine, Future())
        return "".join(engines[index] for index in range(len(prompts)))

    assert place(*(prompt(5, group=group) for group in (7, 8, 9, 7))) == "abca"
    assert place(prompt(6, group=9), prompt(7, group=8)) == "cb"
    assert place(prompt(5)) + place(prompt(5, 6)) == "aa"
    balancer.forget_prompts()
    assert place(prompt(5), prompt(group=7)) == "ba"


@pytest.mark.exhaustive
def test_a_restarted_server_is_named_and_brought_back(servers):
    prompts, model = [prompt(task) for task in (4, 5, 6)], trained(servers[0], 1)
    with VLLMClient(both(servers)) as client:
        client.update_weights(model.state_dict().items())
        servers[1].restart()
        with pytest.raises(WeightsLostError, match=servers[1].url):
            client.generate(prompts, everywhere=True)
        client.update_weights(model.state_dict().items(), version=1)
        assert {answer.policy_version for answer in client.generate(prompts)} == {1}


@pytest.mark.parametrize(("first", "expected"), [(51216, [51216, 51217]), (0, [0, 0])])
def test_each_server_has_a_bridge_port_of_its_own(first, expected):
    config = VLLMConfig(url=["http://a:1", "http://b:1"], bridge_port=first)
    assert [own.bridge_port for own in config.for_each_server()] == expected


def test_every_engine_is_probed_and_a_faulty_server_is_named(servers):
    engine = servers[1].engine
    servers[1].before["/resume"] = lambda: setattr(engine, "is_broken", True)
    config = {"url": [server.url for server in servers], "bucket_mb": 1}
    with (
        open_sampler(servers[0], trained(servers[0], 1), config=config) as sampler,
        pytest.raises(ThinkRLError, match=f"server at {servers[1].url} has failed the probe"),
    ):
        sampler.sync_weights(0)
    ranks = Counter(rank for server in servers for rank, _ in server.sampled)
    assert ranks == {None: 8, "0": 8, "1": 8}


@pytest.mark.parametrize(
    ("started", "message"),
    [
        ({"dtype": "bfloat16"}, "differ in dtype.*bfloat16 at {}"),
        ({"external_lb": True}, "{} holds only some ranks"),
    ],
)
def test_the_check_names_the_server_that_does_not_fit(servers, started, message):
    servers[1].settings |= started
    with pytest.raises(InputError, match=message.format(servers[1].url)):
        check_server(both(servers))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"url": []}, "at least one"),
        ({"url": ["http://a:1", "http://a:1/v1"]}, "listed twice"),
        ({"url": "http://a:1,http://b:1"}, "as a list"),
        ({"url": ["http://a:1", 8001]}, "http://HOST:PORT"),
        ({"url": ["http://a:1", "http://b:1"], "bridge_port": 65535}, "Lower 'bridge_port'"),
    ],
)
def test_a_faulty_list_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        VLLMConfig.parse(values, "rollout.vllm")


@pytest.mark.exhaustive
@pytest.mark.parametrize("peft", [None, {"method": "lora", "r": 4}])
@pytest.mark.parametrize("staleness", [0, 1])
def test_a_run_on_several_servers(config, servers, peft, staleness):
    config["model"]["name"] = str(servers[0].folder)
    config["rollout"] |= {"sampler": "vllm", "vllm": both(servers).model_dump()}
    config["rollout"] |= {"max_staleness": staleness, "samples_per_prompt": 2}
    for server in servers:
        server.settings["max_lora_rank"] = 8
    steps = [line for line in thinkrl.train(config | {"peft": peft}).metrics if line["step"]]
    assert all(line["sync/max_gap"] < 1e-3 for line in steps)
    assert staleness or all(line.get("mismatch_gap", 0) < 1e-4 for line in steps)
    assert all(any(own["temperature"] == 1 for _, own in server.sampled) for server in servers)
