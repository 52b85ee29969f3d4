"""One command starts vLLM, takes turns with it, and ends it."""

import json
import os
import signal
import subprocess
import sys
from itertools import groupby

import pytest
import torch
import yaml

import thinkrl
from tests import tiny
from tests.test_integration.servers import wait_for
from tests.test_integration.test_vllm_training import alphabet_position
from thinkrl.integration.vllm.config import VLLMConfig
from thinkrl.integration.vllm.memory import server_share, sleeping_bytes
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.sampling.colocated import ColocatedSampler, check_colocation
from thinkrl.sampling.colocated_flags import device_variables
from thinkrl.utils.errors import InputError, ThinkRLError

pytestmark = pytest.mark.integration

GIB = 2**30
TURNS = ("/sleep", "/wake_up", "/start_weight_update", "/v1/load_lora_adapter", "/v1/completions")


class Card:
    """80 GiB, on which the server holds its share while it is awake."""

    def __init__(self, fake_vllm):
        self.fake_vllm, self.held = fake_vllm, 20 * GIB

    def total_memory(self):
        return 80 * GIB

    def free_memory(self):
        awake = [
            start["flags"].gpu_memory_utilization * 80 * GIB
            for start in self.fake_vllm.starts
            if start["server"].listener and not start["server"].engine.sleeping_tags
        ]
        return int(80 * GIB - self.held - sum(awake))

    def release_cached_memory(self):
        if self.fake_vllm.starts:
            self.fake_vllm.server.requests.append(("release", {}))


@pytest.fixture
def card(fake_vllm, monkeypatch):
    card = Card(fake_vllm)
    monkeypatch.setattr("thinkrl.sampling.colocated.accelerator_of", lambda _: card)
    return card


@pytest.fixture
def config(config, fake_vllm, caplog):
    caplog.set_level("INFO", "thinkrl")
    vllm = {"colocate": True, "executable": fake_vllm.executable}
    config["algorithm"]["learning_rate"] = 1e-3
    config["rollout"] |= {"sampler": "vllm", "vllm": vllm}
    config["rollout"] |= {"prompts_per_step": 2, "samples_per_prompt": 2, "max_new_tokens": 4}
    config["train"]["steps"] = 2
    config["data"]["eval"] = None
    return {**config, "rewards": [alphabet_position]}


@pytest.fixture
def source(model_dir):
    return ModelSource.open(ModelConfig(name=model_dir, device="cpu"))


def train(config, limit=1e-3, **options):
    steps = [line for line in thinkrl.train(config, **options).metrics if line["step"] > 0]
    assert len(steps) == config["train"]["steps"]
    assert all(line["grad_norm"] > 0 for line in steps)
    assert all(max(line["sync/gap"], line["mismatch_gap"]) < limit for line in steps)
    return steps


def turns(server, *others):
    named = [f"{path} {body.get('tags', '')}".strip() for path, body in server.requests]
    return [name for name, _ in groupby(n for n in named if n.startswith((*TURNS, *others)))]


def open_sampler(source, fake_vllm, **options):
    settings = VLLMConfig(colocate=True, executable=fake_vllm.executable)
    return ColocatedSampler(CausalPolicy(source.load(trainable=True)), source, settings, **options)


def assert_nothing_is_left(fake_vllm, scratch):
    wait_for(lambda: not fake_vllm.running())
    assert not [*scratch.glob("thinkrl-*")]


def test_the_two_take_turns_with_the_memory(config, fake_vllm, card, scratch, caplog):
    def reward(completion, **row):
        for start in fake_vllm.starts:
            start["server"].requests.append(("score", {}))
        return alphabet_position(completion)

    config["rewards"] = [reward]
    config["rollout"]["vllm"]["args"] = ["--max-num-seqs", 64]
    train(config)
    wake = ["release", "/wake_up weights", "/start_weight_update", "release", "/wake_up kv_cache"]
    step = [*wake, "/v1/completions", "release", "/v1/completions", "/sleep", "score"]
    assert turns(fake_vllm.server, "release", "score") == ["/sleep", *step, *step]
    (start,) = fake_vllm.starts
    assert start["flags"].enable_sleep_mode
    assert "--max-num-seqs 64" in " ".join(start["args"])
    assert_nothing_is_left(fake_vllm, scratch)
    written = (path for path in scratch.with_name("run").rglob("*") if path.is_file())
    key = start["env"]["VLLM_API_KEY"]
    assert key not in caplog.text
    assert not any(key.encode() in path.read_bytes() for path in written)


@pytest.mark.parametrize(
    ("method", "num_whole", "way"),
    [
        ("lora", 0, "only the adapter"),
        pytest.param("qlora", 1, "only the adapter", marks=pytest.mark.exhaustive),
        pytest.param(
            "dora", 2, "merged weights, as the adapter is DoRA", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_an_adapter_travels_alone_if_it_can(config, fake_vllm, caplog, method, num_whole, way):
    if method == "qlora":
        pytest.importorskip("bitsandbytes")
    train({**config, "peft": {"method": method, "r": 4}})
    assert turns(fake_vllm.server).count("/start_weight_update") == num_whole
    assert f"vLLM is sent {way}." in caplog.text


@pytest.mark.exhaustive
def test_an_architecture_without_lora_is_served_merged(config, fake_vllm, scratch, caplog):
    fake_vllm.fail_under({"--enable-lora": "LlamaForCausalLM does not support LoRA yet."})
    train({**config, "peft": {"r": 4}})
    assert "merged weights, as vLLM has no LoRA for this architecture" in caplog.text
    assert_nothing_is_left(fake_vllm, scratch)


@pytest.mark.exhaustive
def test_float32_on_a_gpu_is_served_merged(config, fake_vllm, card, caplog):
    train({**config, "peft": {"r": 4}})
    assert not fake_vllm.starts[0]["flags"].enable_lora
    assert "do not compute in float32" in caplog.text


def test_a_model_that_is_not_its_checkpoint_is_served_too(config, fake_vllm):
    config["train"]["steps"] = 1
    config["model"]["special_tokens"] = [f"<new{number}>" for number in range(40)]
    train(config)
    assert fake_vllm.starts[0]["flags"].load_format == "dummy"


@pytest.mark.exhaustive
def test_a_resumed_run_is_the_same_run(config, tmp_path):
    del config["data"]["eval"]
    config["train"] |= {"steps": 3, "eval_every": 1}
    expected = [line["loss"] for line in train(config)]
    config["train"] |= {"steps": 2, "output_dir": str(tmp_path / "resumed")}
    train(config)
    config["train"]["steps"] = 3
    assert [line["loss"] for line in train(config, resume=True)] == expected


def test_the_share_leaves_room_for_what_is_to_come(source, fake_vllm, card):
    with open_sampler(source, fake_vllm, bytes_to_come=lambda: 30 * GIB):
        share = fake_vllm.starts[0]["flags"].gpu_memory_utilization * 80 * GIB
    assert 24 * GIB < share < 30 * GIB - sleeping_bytes(0).gpu
    assert share == pytest.approx(server_share(80 * GIB, 50 * GIB), rel=1e-3)
    with (
        pytest.raises(InputError, match=r"79\.0 of the GPU's 80\.0 GiB.*rollout\.sampler=local"),
        open_sampler(source, fake_vllm, bytes_to_come=lambda: 59 * GIB),
    ):
        pass
    assert len(fake_vllm.starts) == 1


def test_the_share_leaves_room_for_the_moments_and_not_the_gradients(
    config, fake_vllm, card, monkeypatch
):
    asked = []
    monkeypatch.setattr(
        "thinkrl.sampling.colocated.server_share",
        lambda total, resident: asked.append(resident - card.held) or total // 2,
    )
    del config["data"]["eval"]
    config["train"]["steps"] = 1
    train(config)
    assert asked == [2 * sum(weight.nbytes for weight in tiny.make_model().parameters())]


def test_a_reward_model_that_loads_late_gets_its_room(config, fake_vllm, card, caplog):
    def reward(completion, **row):
        card.held = (36 if fake_vllm.starts else 20) * GIB
        return alphabet_position(completion)

    del config["data"]["eval"]
    config["train"]["steps"] = 1
    train({**config, "rewards": [reward]})
    first, second = (start["flags"].gpu_memory_utilization for start in fake_vllm.starts)
    assert first - second == pytest.approx(16 / 80, abs=1e-3)
    assert "Restarting it with a smaller share" in caplog.text


def test_the_server_sleeps_if_the_probe_does_not_fit_beside_it(source, fake_vllm):
    def logprobs(probe):
        if not fake_vllm.server.engine.sleeping_tags:
            raise torch.OutOfMemoryError
        return probe["sampler_logprobs"]

    with open_sampler(source, fake_vllm, logprobs=logprobs) as sampler:
        assert sampler.sync_weights(0)["sync/gap"] == 0


def test_a_failed_start_quotes_the_log_and_keeps_it(config, fake_vllm, scratch):
    fake_vllm.fail_under({"serve": "No available memory for the cache blocks."})
    with pytest.raises(ThinkRLError, match=r"No available memory.* \[key\]\)") as caught:
        thinkrl.train(config)
    (log,) = scratch.glob("thinkrl-*")
    assert str(log) in str(caught.value)


def test_a_run_whose_server_dies_is_saved_and_names_the_log(config, fake_vllm):
    def reward(completion, **row):
        if fake_vllm.starts and fake_vllm.server.listener:
            os.kill(fake_vllm.starts[0]["pids"][0], signal.SIGKILL)
            wait_for(lambda: not fake_vllm.server.listener)
        return alphabet_position(completion)

    with pytest.raises(ThinkRLError, match=r"(?s)status -9.*Its log is .*Step 1 is saved"):
        thinkrl.train({**config, "rewards": [reward]})


@pytest.mark.exhaustive
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_command_ends_the_server(config, fake_vllm, tmp_path, number):
    config["train"]["steps"], config["rewards"] = 10_000, ["tests.tiny:share_of_digits"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "thinkrl", "train", "--config", tmp_path / "config.yaml"]
    with subprocess.Popen(command, start_new_session=True) as run:
        try:
            wait_for(lambda: fake_vllm.starts and turns(fake_vllm.server).count("/sleep") > 2, 200)
            os.killpg(run.pid, number)
            run.wait(60)
        finally:
            run.kill()
    wait_for(lambda: not fake_vllm.running())
    assert number == signal.SIGKILL or any((tmp_path / "run" / "checkpoints").iterdir())


@pytest.mark.parametrize(
    "command",
    [
        "generate",
        *(pytest.param(c, marks=pytest.mark.exhaustive) for c in ("eval", "check", "reason")),
    ],
)
def test_other_commands_start_the_server_too(config, fake_vllm, cli, scratch, tmp_path, command):
    rows = tiny.write_jsonl(tmp_path / "few.jsonl", [{"prompt": "9+9=", "answer": "18"}])
    config["data"]["eval"], config["rewards"] = str(rows), ["tests.tiny:share_of_digits"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    own = {"eval": ["--out", "out"], "check": []}.get(command, ["-p", "1+1="])
    status, output, errors = cli(command, "--config", "config.yaml", *own)
    assert status == 0, output + errors
    assert turns(fake_vllm.server).count("/start_weight_update") >= 1
    assert command != "check" or "fell asleep" in " ".join(output.split())
    assert_nothing_is_left(fake_vllm, scratch)


@pytest.mark.parametrize(
    ("rollout", "vllm", "message"),
    [
        ({"max_staleness": 1}, {}, "max_staleness samples during updates.*thinkrl serve"),
        ({"sampler": "local"}, {}, "no effect unless sampler is vllm"),
        ({}, {"url": "http://127.0.0.1:9"}, "'url' has no effect with colocate"),
        ({}, {"transport": "nccl"}, "two processes on one GPU"),
        ({}, {"colocate": False}, "'executable' has no effect without colocate"),
        ({}, {"executable": "/nowhere/vllm"}, r"rollout\.vllm\.executable.*Install vLLM"),
        ({}, {"args": ["--host", "0.0.0.0"]}, r"rollout\.vllm\.args: --host"),
    ],
)
def test_what_cannot_work_is_refused_first(config, no_model_loading, rollout, vllm, message):
    config["rollout"] |= {**rollout, "vllm": config["rollout"]["vllm"] | vllm}
    with pytest.raises(InputError, match=message):
        thinkrl.train(config)


def test_a_colocated_run_can_be_sampled_without_vllm(config, fake_vllm, cli, tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config | {"rewards": None}))
    local = ["rollout.sampler=local", "rollout.vllm={}"]
    assert cli("generate", "--config", "config.yaml", "-p", "1+1=", *local)[0] == 0
    assert not fake_vllm.starts


def test_several_processes_are_refused(source):
    with pytest.raises(InputError, match=r"there are 2.*thinkrl serve"):
        check_colocation(VLLMConfig(colocate=True), source, 2)


def test_the_new_keys_are_stored_only_when_set():
    assert not {"colocate", "executable", "args"} & VLLMConfig().model_dump().keys()
    settings = VLLMConfig(colocate=True, executable="other", args=("--seed", "1"))
    assert VLLMConfig.parse(json.loads(settings.model_dump_json())) == settings


@pytest.mark.parametrize(("visible", "expected"), [(None, "1"), ("5, GPU-abc", "GPU-abc")])
def test_the_server_sees_only_the_trainers_gpu(monkeypatch, visible, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert device_variables(torch.device("cuda", 1)) == {"CUDA_VISIBLE_DEVICES": expected}


@pytest.mark.requires_vllm
@pytest.mark.parametrize("peft", [None, {"r": 4}], ids=["full", "lora"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_run_on_vllm_itself(config, served_dir, monkeypatch, caplog, device, peft):
    executable = os.environ.get("THINKRL_TEST_VLLM")
    if not executable or (device == "cpu" and torch.cuda.is_available()):
        pytest.skip("set THINKRL_TEST_VLLM to a vllm executable for this device")
    free = []

    def reward(completion, **row):
        free.append(torch.cuda.mem_get_info() if device == "cuda" else (1, 1))
        return alphabet_position(completion)

    # vLLM's own sockets lie in the temporary folder, and their paths must be short.
    monkeypatch.delenv("TMPDIR")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    args = ["--enforce-eager", "--gpu-memory-utilization", "0.2"] if device == "cpu" else []
    config["model"] = {"name": str(served_dir), "device": device}
    config["rollout"]["vllm"] |= {"executable": executable, "args": args}
    train({**config, "peft": peft, "rewards": [reward]}, 1e-3 if device == "cpu" else 0.15)
    assert ("only the adapter" in caplog.text) == bool(peft)
    assert "merged" not in caplog.text
    assert all(total - left < 4 * GIB for left, total in free)
