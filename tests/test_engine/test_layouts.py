"""Ranks that divide the layers, the experts or the tokens make the run that one process makes."""

import os
import re
from functools import cache
from itertools import product

import peft
import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests import tiny
from tests.test_engine import jobs
from tests.test_engine.cases import cut_back_to_first_step, make_run, train_alone
from tests.test_models.test_experts.mixtures import ASKING, save_mixture
from thinkrl import InputError
from thinkrl.engine.layout import Layout
from thinkrl.engine.model_parallel import check_layout
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.models.policies.scalar import ScalarPolicy

pytestmark = [pytest.mark.integration, pytest.mark.slow]

KEYS = {"t": "tensor_parallel", "e": "expert_parallel", "c": "context_parallel", "r": "replicas"}
# A layout is written as its sizes: t2e4. FSDP takes the ranks that they leave.
LAYOUTS = {
    2: {"dense": "t2 c2 r2", "mixture": "t2 e2 c2 t2e2", "hybrid": "t2 c2"},
    4: {
        "dense": "t1 t2 c2 c4 t2c2 r2",
        "mixture": "t2 e2 e4 c2 t2e4 c2e2",
        "hybrid": "t1 t2 c2",
    },
}
OTHERS = {
    # Its plan says nothing of its QK norms.
    "glm4_moe": {**tiny.ARCHITECTURES["qwen3"], "use_qk_norm": True, "first_k_dense_replace": 2},
    # Its attention layers share their weights.
    "zamba2": {
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "mamba", "hybrid"],
        "num_attention_heads": 2,
        "n_mamba_heads": 2,
        "mamba_d_state": 4,
        "chunk_size": 4,
        "adapter_rank": 4,
    },
}
USUAL = {
    2: [
        *(("grpo_lora", "dense", "t2"), ("dpo", "hybrid", "c2"), ("ppo", "mixture", "t2e2")),
        *(("sft", "adapter", "t2"), ("sft", "glm4_moe", "t2"), ("dpo", "zamba2", "t1")),
        ("distill_jsd", "dense", "t2"),
    ],
    4: [("grpo", "mixture", "c2e2"), ("dpo", "dense", "t2")],
}


@cache
def model_of(inputs, kind):
    """The dense one ties its head, and has norms over each head. No vocabulary divides by 4."""
    if kind == "mixture":
        return save_mixture(inputs / kind, "qwen3_moe", initializer_range=0.1, **ASKING)
    sizes = {
        "vocab_size": tiny.VOCAB_SIZE + (1 if kind == "hybrid" else 2),
        "initializer_range": 0.1,
    }
    if kind == "hybrid":
        return tiny.save_model(inputs / kind, "qwen3_5_text", **sizes)
    if kind in OTHERS:
        return tiny.save_model(inputs / kind, kind, **sizes, **OTHERS[kind])
    if kind == "adapter":
        # PiSSA rewrites the base as it loads, and the head is trained whole.
        base = AutoModelForCausalLM.from_pretrained(inputs / "model")
        options = {"init_lora_weights": "pissa", "modules_to_save": ["lm_head"]}
        config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options)
        peft.get_peft_model(base, config).save_pretrained(inputs / kind)
        return inputs / kind
    if kind == "rater":
        sizes |= {"auto_class": AutoModelForSequenceClassification, "num_labels": 1}
    return tiny.save_model(inputs / kind, "qwen3", tie_word_embeddings=True, **sizes)


def run_of(inputs, folder, case, kind, layout="", **changes):
    train = {f"train.{KEYS[key]}": int(size) for key, size in re.findall(r"(\w)(\d)", layout)}
    train |= {"train.steps": 2, "train.distributed": "fsdp" if layout else "auto"}
    if case == "grpo":
        changes["algorithm.entropy_coef"] = 0.1
    if case == "ppo":
        rater = model_of(inputs, "rater")
        changes["rewards"] = [
            {"name": "reward_model", "model": rater},
            "tests.tiny:share_of_digits",
        ]
    if kind == "mixture":
        train["train.activation_checkpointing"] = True
    model = {"model.name": str(model_of(inputs, kind))}
    return make_run(inputs, case, folder, **model, **train, **changes)


@pytest.fixture(scope="module")
def expected(inputs, tmp_path_factory):
    @cache
    def folder_of(case, kind):
        train_alone(run_of(inputs, folder := tmp_path_factory.mktemp(case), case, kind))
        return folder

    return folder_of


@pytest.mark.parametrize("processes", [2, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_each_layout_makes_the_run_of_one_process(processes, inputs, expected, tmp_path, subtests):
    wanted = USUAL[processes]
    if os.environ.get("THINKRL_TEST_ALL"):
        wanted = wanted + [
            (case, kind, layout)
            for case, (kind, layouts) in product(("grpo", "ppo", "dpo"), LAYOUTS[processes].items())
            for layout in layouts.split()
        ]
    runs = {"-".join(parts): run_of(inputs, tmp_path / "-".join(parts), *parts) for parts in wanted}
    killer = {
        "rewards": [{"name": f"{jobs.WORKER}:kills_the_last_rank", "label": "share_of_digits"}]
    }
    last = "r2t2" if processes == 4 else "c2"
    killed = run_of(inputs, tmp_path / "killed", "grpo", "dense", last, **killer)

    ranks = jobs.run_plan(tmp_path, {**runs, "killed": killed}, processes, expected_status=1)

    for name in runs:
        with subtests.test(name):
            assert [facts[name].get("error") for facts in ranks] == [None] * processes
            # Vectors and routers stay whole.
            most = max(max(facts[name]["loaded"]) for facts in ranks)
            assert most < 1.1 / processes + (0.2 if "adapter" in name else 0.02)
            jobs.assert_same_run(tmp_path / name, expected(*name.split("-")[:2]))
    assert "Another rank died or fell silent while scoring" in ranks[0]["killed"]["error"]
    resumed = cut_back_to_first_step(tmp_path / "killed", tmp_path / "resumed")
    if processes == 4:
        run = run_of(inputs, resumed, "grpo", "dense", "c2", resume=True)
        assert "error" not in jobs.run_plan(tmp_path, {"resumed": run})[0]["resumed"]
    else:
        train_alone(run_of(inputs, resumed, "grpo", "dense", resume=True))
    jobs.assert_same_run(resumed, expected("grpo", "dense"))


def test_a_critic_shares_weights_between_layers_as_its_policy_does():
    policy = CausalPolicy(tiny.make_model("zamba2", **OTHERS["zamba2"]), fast_path=False)
    trunk = ScalarPolicy.from_trunk_of(policy).model.base_model
    assert len(list(trunk.parameters())) == len(list(policy.model.base_model.parameters()))


def test_qk_norms_with_a_weight_for_each_head_are_refused():
    model = tiny.make_model("cohere", num_attention_heads=4, use_qk_norm=True)
    with pytest.raises(InputError, match=r"no plan for .*q_norm"):
        check_layout(model, Layout(tensor=2))
