"""Tiny runs of every algorithm and adapter."""

import shutil
from functools import cache

import thinkrl
from tests import tiny
from tests.test_engine import jobs
from tests.test_models.test_looped import ouro
from thinkrl.registry import ALGORITHM_REGISTRY

LORA = {"peft": {"method": "lora", "r": 2}}
STEPS = {"rollout.step_separator": "1"}
CASES = {
    **{name: (name, {}) for name in ALGORITHM_REGISTRY},
    "star": (
        "star",
        {
            "algorithm.correct_above": 0.1,
            "algorithm.hint": "{prompt}",
            "rollout.stop": list("01234"),
        },
    ),
    "grpo_tree": ("grpo", {**STEPS, "algorithm.advantage": "siblings", "rollout.tree_width": 2}),
    "ppo_steps": ("ppo", {**STEPS, "step_scorer": f"{jobs.WORKER}:shortness"}),
    "grpo_kl": ("grpo", {"algorithm.kl_coef": 0.1, "algorithm.minibatches": 2}),
    "distill_jsd": ("distill", {"algorithm.divergence": "jsd"}),
    "distill_sampled": ("distill", {"algorithm.sampled_token": True}),
    "distill_self": ("distill", {"teacher": {"hint": "{prompt}", "update_rate": 0.5}}),
    "distill_self_lora": ("distill", {**LORA, "teacher": {"hint": "{prompt}", "update_rate": 0.5}}),
    "grpo_top_p": ("grpo", {"rollout.top_p": 0.8, "algorithm.top_entropy_quantile": 0.5}),
    "dpo_synced": ("dpo", {"algorithm.reference_sync_every": 1}),
    "grpo_checkpointed": ("grpo", {"train.activation_checkpointing": True}),
    "grpo_plain_path": ("grpo", {"model.fast_path": False}),
    "grpo_lora": ("grpo", {**LORA, "algorithm.kl_coef": 0.1}),
    "grpo_adalora": ("grpo", {"peft": {"method": "adalora", "r": 2}}),
    "grpo_qlora": ("grpo", {"peft": {"method": "qlora", "r": 2}}),
    "grpo_prefix": ("grpo", {"peft": {"method": "prefix_tuning"}}),
    # Its first step has one group that varies, and its later steps have none at all.
    "grpo_idle_rank": (
        "grpo",
        {"rewards": [f"{jobs.WORKER}:only_one_group_varies"], "data.shuffle": False},
    ),
    "rltt_learned": ("rltt", {"algorithm.loop_weights": "learned"}),
    "ppo_adaptive_kl": ("ppo", {"algorithm.kl_target": 0.01, "algorithm.kl_horizon": 20}),
    "ppo_lora": ("ppo", LORA),
    "vapo_warmup": ("vapo", {"algorithm.critic_warmup_steps": 2}),
    "vapo_shared": ("vapo", {"algorithm.critic_warmup_steps": 1, "algorithm.share_trunk": True}),
    "dpo_one_pair": ("dpo", {"train.batch_size": 1}),
    "dpo_dora": ("dpo", {"peft": {"method": "dora", "r": 2}}),
    "sft_ia3": ("sft", {"peft": {"method": "ia3"}}),
    "sft_adapted_head": ("sft", {"peft": {"r": 2, "target_modules": ["v_proj", "lm_head"]}}),
    "ppo_delta_net": ("ppo", {}),
    "grpo_mamba2": ("grpo", {**LORA, "train.activation_checkpointing": True}),
    "grpo_shared_keys": ("grpo", {}),
}
ARCHITECTURES = {
    "ppo_delta_net": "qwen3_5_text",
    "grpo_mamba2": "granitemoehybrid",
    "grpo_shared_keys": "gemma4_text",
}


def make_run(inputs, case, folder, resume=False, **changes):
    name, overrides = CASES[case]
    kind = ALGORITHM_REGISTRY[name].data_kind
    config = {
        "model": {"name": str(inputs / "model"), "device": "cpu"},
        # Adam's eps is raised, as it would otherwise blow rounding in near-zero gradients up.
        "algorithm": {"name": name, "learning_rate": 3e-3, "adam_eps": 1e-3, "max_grad_norm": 0.5},
        "data": {"train": str(inputs / f"{kind}.jsonl"), "eval_rows": 3},
        "train": {"steps": 3, "save_every": 1, "keep_checkpoints": 3},
    }
    config["train"] |= {"max_tokens_per_microbatch": 40, "output_dir": str(folder)}
    if kind == "prompts":
        config["rewards"] = [f"{jobs.WORKER}:share_of_digits"]
        config["rollout"] = {"prompts_per_step": 3, "samples_per_prompt": 3, "max_new_tokens": 5}
    else:
        config["train"]["batch_size"] = 5
    if name in ("rltt", "looped_sft"):
        config["model"]["name"] = str(looped_model(inputs))
    if name == "distill":
        config["teacher"] = str(teacher_model(inputs))
    if case in ARCHITECTURES:
        config["model"]["name"] = str(other_model(inputs, ARCHITECTURES[case]))
    if "ppo" in name or name == "vapo":
        config["algorithm"]["critic_learning_rate"] = 1e-3
    return {"config": config, "overrides": {**overrides, **changes}, "resume": resume}


@cache
def other_model(inputs, architecture):
    return tiny.save_model(inputs / architecture, architecture, initializer_range=0.1)


@cache
def teacher_model(inputs):
    sizes = {"hidden_size": 48, "vocab_size": tiny.VOCAB_SIZE + 6, "initializer_range": 0.1}
    return tiny.save_model(inputs / "teacher", "qwen3", seed=1, **sizes)


@cache
def looped_model(inputs):
    return ouro.save_model(inputs / "looped", initializer_range=0.1, total_ut_steps=2)


def train_alone(run):
    thinkrl.train(run["config"], run["overrides"], resume=run["resume"], progress=False)


def cut_back_to_first_step(run, copy):
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("model", "critic", "*0002", "*0003"))
    return copy
