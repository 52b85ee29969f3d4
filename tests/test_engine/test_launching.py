"""Other launchers and set-ups, and what happens when a rank fails."""

import json
import os

import pytest
import torch
import yaml

import thinkrl
from tests import tiny
from tests.test_engine import jobs
from tests.test_engine.cases import cut_back_to_first_step, make_run, train_alone
from tests.test_integration.stand_in import StandIn

pytestmark = [pytest.mark.integration, pytest.mark.slow]


def as_file(run, path):
    config = thinkrl.load_config(run["config"], run["overrides"])
    path.write_text(yaml.safe_dump(config.model_dump(mode="json", exclude_unset=True)))
    return path


@pytest.mark.exhaustive
def test_three_ranks_on_two_nodes(inputs, alone, tmp_path):
    """One job for several checks, as starting it takes longer than they do."""
    zero3, own_json = jobs.STRATEGIES["zero3"], tmp_path / "deepspeed.json"
    offload = {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto"}
    own_json.write_text(json.dumps({"zero_optimization": offload, "bf16": {"enabled": "auto"}}))
    offloaded = {"train.distributed": "deepspeed", "train.deepspeed_config": own_json}
    faults = {
        "fails_on_the_last_rank": ("must return a list", 9),
        "breaks_the_last_ranks_data": ("The stream has broken", 9),
        "signals_the_last_rank": ("Stopped by SIGTERM", 9),
        "fills_the_last_ranks_disk": ("step-000002 (File too large)", 1),
        "fills_the_last_ranks_memory": ("while updating the weights", 9),
    }
    resumed = cut_back_to_first_step(alone("ppo"), tmp_path / "resumed")
    runs = {
        "auto": make_run(inputs, "ppo", tmp_path / "auto"),
        "resumed": make_run(inputs, "ppo", resumed, resume=True, **zero3),
        "offloaded": make_run(inputs, "ppo", tmp_path / "offloaded", **offloaded),
    }
    for name, (_, save_every) in faults.items():
        changes = {"rewards": [{"name": f"{jobs.WORKER}:{name}", "label": "share_of_digits"}]}
        changes |= {
            **jobs.STRATEGIES["ddp" if "memory" in name else "fsdp"],
            "train.save_every": save_every,
        }
        runs[name] = make_run(inputs, "grpo", tmp_path / name, **changes)
    plan, port = jobs.write_plan(tmp_path, runs), jobs.free_port()

    nodes = [
        jobs.torchrun(
            "--nnodes",
            2,
            "--node_rank",
            node,
            "-m",
            jobs.WORKER,
            plan,
            processes=2 - node,
            port=port,
        )
        for node in range(2)
    ]

    for status, output in map(jobs.finish, nodes):
        assert status == 0, output[-6000:]
    ranks = jobs.read_facts(tmp_path, 3)
    for name in ("auto", "resumed", "offloaded"):
        assert [facts[name].get("error", facts[name].get("processes")) for facts in ranks] == [
            3
        ] * 3
        jobs.assert_same_run(tmp_path / name, alone("ppo"))
    for name, (message, _) in faults.items():
        for facts in ranks:
            assert message in facts[name]["error"]
            assert "Step 1 is saved" in facts[name]["error"]
        train_alone(make_run(inputs, "grpo", tmp_path / name, resume=True))
        jobs.assert_same_run(tmp_path / name, alone("grpo"))


@pytest.mark.exhaustive
def test_accelerate_launch_chooses_the_strategy(inputs, alone, tmp_path):
    config = as_file(make_run(inputs, "grpo", tmp_path / "run"), tmp_path / "grpo.yaml")
    address = ("--main_process_ip", "127.0.0.1", "--main_process_port", jobs.free_port())
    launch = ("accelerate.commands.launch", "--use_fsdp", "--num_processes", 2, *address)

    status, output = jobs.finish(jobs.start(*launch, "-m", "thinkrl", "train", "--config", config))

    assert status == 0, output[-6000:]
    assert output.count("(fsdp, 2 processes)") == output.count("The model is in") == 1
    jobs.assert_same_run(tmp_path / "run", alone("grpo"))


@pytest.mark.exhaustive
def test_a_killed_rank_ends_the_job_with_an_error(inputs, tmp_path):
    """No launcher watches over these ranks, as none would over one on a node that is lost."""
    changes = {"rewards": [f"{jobs.WORKER}:kills_the_last_rank"], **jobs.STRATEGIES["fsdp"]}
    config = as_file(make_run(inputs, "grpo", tmp_path / "run", **changes), tmp_path / "grpo.yaml")
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.free_port()), "WORLD_SIZE": "2"}

    ranks = [
        jobs.start("thinkrl", "train", "--config", config, RANK=rank, LOCAL_RANK=rank, **job)
        for rank in "01"
    ]

    (status, output), (killed, _) = map(jobs.finish, ranks)
    assert (status, killed) == (1, -9)
    assert "Another rank died or fell silent while scoring completions" in output
    assert "Traceback" not in output
    assert (tmp_path / "run/checkpoints/step-000001/state.json").is_file()


@pytest.mark.exhaustive
def test_sharded_weights_reach_a_server_and_half_precision_holds(inputs, tmp_path):
    with StandIn(inputs / "model") as server:
        rollout = {"rollout.sampler": "vllm", "rollout.vllm": {"url": server.url, "bridge_port": 0}}
        variants = {
            "served": ("grpo", rollout, "fsdp"),
            "served_lora": ("grpo_lora", {**rollout, "rollout.max_staleness": 1}, "zero3"),
            "float16": ("dpo", {"model.dtype": "float16"}, "zero3"),
            "bfloat16_lora": ("dpo_dora", {"model.dtype": "bfloat16"}, "fsdp"),
        }
        runs, everything = {}, os.environ.get("THINKRL_TEST_ALL")
        for name, (case, changes, own_strategy) in variants.items():
            train_alone(make_run(inputs, case, tmp_path / name, **changes))
            for strategy in ("fsdp", "zero3") if everything else (own_strategy,):
                folder = tmp_path / f"{name}-{strategy}"
                runs[folder.name] = make_run(
                    inputs, case, folder, **changes, **jobs.STRATEGIES[strategy]
                )
        ranks = jobs.run_plan(tmp_path, runs)

    for name in runs:
        assert [facts[name].get("error", facts[name].get("processes")) for facts in ranks] == [2, 2]
        tolerance = 2e-5 if "served" in name else 2e-3
        jobs.assert_same_run(tmp_path / name, tmp_path / name.partition("-")[0], tolerance)
        if "served" in name:
            metrics = tiny.read_jsonl(tmp_path / name / "metrics.jsonl")[1:]
            assert max(line["sync/gap"] for line in metrics) < 1e-3


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")
@pytest.mark.parametrize("strategy", jobs.STRATEGIES)
def test_two_gpus_make_the_run_of_one(strategy, inputs, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    on_gpu = {"model.device": "auto", "model.dtype": "float32"}
    runs = {}
    for case in ("grpo_kl", "ppo_lora", "vapo_warmup", "dpo_one_pair"):
        train_alone(make_run(inputs, case, tmp_path / f"{case}_alone", **on_gpu))
        runs[case] = make_run(inputs, case, tmp_path / case, **on_gpu, **jobs.STRATEGIES[strategy])
    ranks = jobs.run_plan(tmp_path, runs)
    for case in runs:
        assert [facts[case]["processes"] for facts in ranks] == [2, 2]
        jobs.assert_same_run(tmp_path / case, tmp_path / f"{case}_alone", tolerance=1e-4)


def test_ranks_share_the_first_ones_objects_and_any_ones_stop(model_dir, tmp_path):
    script, run = "tests.test_engine.objects_script", tmp_path / "run"
    status, output = jobs.finish(jobs.torchrun("-m", script, model_dir, run))
    assert status == 0, output[-3000:]
    assert torch.equal(*(torch.load(run / f"{rank}.pt") for rank in (0, 1)))
    assert tiny.read_jsonl(run / "metrics.jsonl")[-1]["step"] == 2
    assert len(list((run / "inputs").iterdir())) == 2
