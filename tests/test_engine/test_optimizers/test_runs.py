"""The `optimizer` section in whole runs and in the library, and what it refuses."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import thinkrl
from tests import tiny
from tests.test_engine import jobs
from tests.test_engine.cases import cut_back_to_first_step, make_run, train_alone
from tests.test_engine.test_optimizers.own import SETTINGS, Averaging
from thinkrl.engine.ranks import Ranks
from thinkrl.models import CausalPolicy, ModelSource
from thinkrl.registry import ALGORITHM_REGISTRY
from thinkrl.training.job import Job

BFLOAT16 = {"model.dtype": "bfloat16"}
LEANEST = SETTINGS["8bit_stochastic"]
ROWS = tiny.grouped_rows()


@pytest.fixture(scope="module")
def wide_dir(tmp_path_factory):
    """Its MLPs are large enough for 8-bit moments."""
    folder = tmp_path_factory.mktemp("wide")
    return tiny.save_model(folder, initializer_range=0.05, intermediate_size=132)


def train(config, overrides, **options):
    return thinkrl.train(config, overrides, progress=False, **options)


def last_tensors(run):
    (file,) = max(run.glob("checkpoints/step-*")).glob("*.safetensors")
    return load_file(file)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("8bit_stochastic", "bfloat16"),
        ("8bit_compensated", "float32"),
        ("muon_stochastic", "bfloat16"),
        ("own", "float32"),
        *(pytest.param(name, "auto", marks=pytest.mark.exhaustive) for name in SETTINGS),
    ],
)
def test_a_resumed_run_is_identical(name, dtype, config, wide_dir, tmp_path):
    settings = {"optimizer": SETTINGS[name], "model.dtype": dtype, "model.name": wide_dir}
    train(
        config, {**settings, "train.steps": 3, "train.save_every": 1, "train.keep_checkpoints": 3}
    )
    whole, cut = tmp_path / "run", cut_back_to_first_step(tmp_path / "run", tmp_path / "cut")

    train(cut / "config.yaml", {}, resume=True)

    assert_identical(last_tensors(cut), last_tensors(whole))
    assert_identical(jobs.saved_weights(cut), jobs.saved_weights(whole))
    assert all(line.get("grad_norm", 1) for line in tiny.read_jsonl(whole / "metrics.jsonl"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_ppo_keeps_bfloat16_values_under_a_float32_scalar_head(dtype, config, tmp_path, cli):
    changes = {"algorithm.name": "ppo", "algorithm.kl_coef": 0.1, "train.steps": 2}
    train(config, {**changes, "optimizer": LEANEST, "model.dtype": dtype})

    weights = jobs.saved_weights(tmp_path / "run")
    head = weights.pop(("critic", "score.weight"))
    assert head.dtype == torch.float32
    assert not head.equal(head.bfloat16().float())
    assert {weight.dtype for weight in weights.values()} == {getattr(torch, dtype)}
    assert all(weight.equal(weight.bfloat16().to(weight)) for weight in weights.values())
    status, _, errors = cli("export", tmp_path / "run/checkpoints/step-000002", "--out", "exported")
    assert status == 0, errors
    for name, exported in load_file("exported/model.safetensors").items():
        assert exported.equal(weights["model", name].float())


def test_only_another_optimiser_than_the_default_is_stored_and_none_may_change(config, tmp_path):
    train(config, {"train.steps": 1, "optimizer": "adamw"})
    assert "optimizer" not in (tmp_path / "run/config.yaml").read_text().replace(str(tmp_path), "")
    state = json.loads((tmp_path / "run/checkpoints/step-000001/state.json").read_text())
    assert "optimizer_name" not in state["state"]["algorithm"]["engine"]
    with pytest.raises(thinkrl.InputError, match=r"optimizer\.name was 'adamw' and is now 'muon'"):
        train(config, {"optimizer": "muon"}, resume=True)

    shutil.rmtree(tmp_path / "run")
    train(config, {"train.steps": 1, "optimizer.weights": "bfloat16"})
    with pytest.raises(thinkrl.InputError, match=r"optimizer\.weights was 'bfloat16'"):
        train(config, {}, resume=True)


def test_the_other_commands_take_the_section(config, tmp_path, cli):
    config["model"]["dtype"] = "bfloat16"
    (tmp_path / "lean.yaml").write_text(json.dumps({**config, "optimizer": LEANEST}))
    for command in (["check", "algorithm.learning_rate=1e-5"], ["generate", "--prompt", "1+1="]):
        status, output, errors = cli(*command, "--config", tmp_path / "lean.yaml")
        assert status == 0, output + errors


def test_a_bare_name_can_be_extended(config, tmp_path):
    (tmp_path / "base.yaml").write_text(json.dumps({**config, "optimizer": "adamw_8bit"}))
    child = {"extends": tmp_path / "base.yaml", "optimizer": {"weights": "bfloat16"}}
    for loaded in (
        thinkrl.load_config(child),
        thinkrl.load_config(tmp_path / "base.yaml", ["optimizer.weights=bfloat16"]),
    ):
        assert (loaded.optimizer.name, loaded.optimizer.weights) == ("adamw_8bit", "bfloat16")


SGD = {"optimizer": "torch.optim:SGD"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": "adamw8bit"}, "Did you mean 'adamw_8bit'"),
        ({"optimizer": "torch.optim.SGD"}, "write MODULE:CLASS"),
        ({"optimizer": "torch.nn:Linear"}, "no subclass of torch.optim.Optimizer"),
        ({"optimizer": "torch.optim:LBFGS"}, "cannot update a matrix.*closure"),
        ({"optimizer.lr": 0.1}, "Set algorithm.learning_rate"),
        ({"optimizer.betas": [0.9, 0.9]}, "Set algorithm.adam_betas"),
        ({"optimizer.weight": "bfloat16"}, "Did you mean 'weights'"),
        ({"optimizer.rounding": "compensated"}, "no effect unless optimizer.weights"),
        ({"optimizer": {"name": "muon", "momentun": 0.9}}, "Did you mean 'momentum'"),
        ({"optimizer": {"name": "muon", "ns_steps": 100}}, "less than 100"),
        ({**SGD, "optimizer.momentum": -1}, "Invalid momentum"),
        ({**SGD, "optimizer.params": []}, "gets the trained weights"),
        ({**SGD, "optimizer.weights": "bfloat16"}, "would round small updates"),
        ({**SGD, "algorithm.adam_eps": 0.1}, "adam_eps has no effect"),
        ({"optimizer": SETTINGS["own"], "algorithm.weight_decay": 1}, "weight_decay has no effect"),
        (
            {"optimizer": {"name": "torch.optim:Adam", "eps": 1}, "algorithm.adam_eps": 0.1},
            "not both",
        ),
        ({"optimizer": LEANEST, "peft.method": "lora"}, "no effect under an adapter"),
        ({"optimizer": LEANEST, "model.dtype": "float16"}, "computes in float16"),
    ],
)
def test_a_faulty_section_is_refused_before_loading(changes, message, config, no_model_loading):
    with pytest.raises(thinkrl.InputError, match=message):
        train(config, changes)


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed"])
def test_sharding_is_refused_before_loading(strategy, config, no_model_loading):
    loaded = thinkrl.load_config(config, {"optimizer": "muon"})
    with pytest.raises(thinkrl.InputError, match=f"{strategy} shards only adamw"):
        Job(Ranks(0, 2), strategy).plan(loaded, ModelSource.open(loaded.model))


def test_an_algorithm_rounds_its_model_before_it_copies_the_reference(caplog):
    policy = CausalPolicy(tiny.make_model(), compute_dtype=torch.bfloat16)
    grpo = ALGORITHM_REGISTRY["grpo"](policy, kl_coef=0.1, optimizer=LEANEST)
    batch = grpo.prepare(ROWS)
    assert {weight.dtype for weight in policy.parameters()} == {torch.bfloat16}
    assert grpo.logprobs(batch).equal(grpo.reference_logprobs(batch))
    assert "round away" not in caplog.text
    ALGORITHM_REGISTRY["grpo"](tiny.make_model().bfloat16(), optimizer="adamw_8bit")
    assert "round away" in caplog.text


def test_an_algorithm_takes_a_class_and_refuses_anothers_state():
    own = ALGORITHM_REGISTRY["grpo"](tiny.make_model(), optimizer=Averaging)
    own.learn(ROWS)
    with pytest.raises(thinkrl.InputError, match="optimiser Averaging, and this one is adamw"):
        ALGORITHM_REGISTRY["grpo"](tiny.make_model()).load_state_dict(own.state_dict())


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
@pytest.mark.parametrize("optimizer", ["8bit_stochastic", "muon_stochastic"])
def test_every_architecture_trains_in_bfloat16(name, optimizer):
    policy = CausalPolicy(tiny.make_model(name), compute_dtype=torch.bfloat16)
    sft = ALGORITHM_REGISTRY["sft"](policy, learning_rate=0.003, optimizer=SETTINGS[optimizer])
    losses = [sft.learn(ROWS)["loss"] for _ in range(3)]
    assert losses[-1] < losses[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", [*ALGORITHM_REGISTRY, "vapo_shared", "rltt_learned"])
def test_every_algorithm_trains_in_bfloat16(case, inputs, tmp_path):
    train_alone(make_run(inputs, case, tmp_path / "run", optimizer=LEANEST, **BFLOAT16))
    assert any(line.get("grad_norm") for line in tiny.read_jsonl(tmp_path / "run/metrics.jsonl"))


@pytest.mark.exhaustive
@pytest.mark.integration
@pytest.mark.slow
def test_two_ranks_stay_alike_and_resume_identically(inputs, wide_dir, tmp_path):
    runs, shared = {}, {"model.name": wide_dir, "algorithm.adam_eps": 1e-8, **BFLOAT16}
    for name in SETTINGS:
        for run, folder, steps in ((name, name, 3), ("first", "cut", 1), ("rest", "cut", 3)):
            settings = {**shared, "optimizer": SETTINGS[name], "train.steps": steps}
            path = tmp_path / name / folder
            runs[f"{name}/{run}"] = make_run(inputs, "grpo", path, run == "rest", **settings)

    ranks = jobs.run_plan(tmp_path, runs)

    assert [run["error"] for facts in ranks for run in facts.values() if "error" in run] == []
    # Each rank writes a share of a checkpoint, so ranks that differed would resume otherwise.
    for name in SETTINGS:
        assert_identical(*(jobs.saved_weights(tmp_path / name / run) for run in (name, "cut")))
