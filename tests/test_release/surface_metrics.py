"""Finds the names of the metrics by making one step with each algorithm, and with each option."""

from collections import defaultdict

import thinkrl
from tests import tiny
from tests.test_integration.stand_in import StandIn
from tests.test_release.stored_run import STORED
from tests.test_release.surface_names import built_in
from thinkrl.registry import ALGORITHM_REGISTRY
from thinkrl.rewards.code.runner import CodeOutcome

# Stored weights sample the same answers whatever the libraries' versions.
MODEL = STORED / "start"
LOOPED = ("looped_sft", "rltt")
OURO = {"model_type": "ouro", "total_ut_steps": 2, "num_hidden_layers": 1, "hidden_size": 16}
OURO |= {"num_attention_heads": 2, "intermediate_size": 16}
DREAM = {"model_type": "Dream", "num_hidden_layers": 1, "hidden_size": 16}
DREAM |= {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}
RANK_HEAD = {
    "model": {"name": "builtin:characters", "from_scratch": DREAM, "device": "cpu"},
    "algorithm.masking": {"rank_head": "joint"},
}
MIXTRAL = {**DREAM, "model_type": "mixtral", "output_router_logits": True}
MIXTURE = {"model": {"name": "builtin:characters", "from_scratch": MIXTRAL, "device": "cpu"}}
OPTIONS = {
    "algorithm.kl_coef": 0.1,
    "algorithm.entropy_coef": 0.1,
    "algorithm.mismatch_correction": "token_truncate",
    "model.dtype": "float16",
    "step_scorer": "equations",
}


def own(completions, **columns):
    """No group is flat, so no term of a loss is skipped."""
    return [float(index % 2) for index in range(len(completions))]


def metrics(scratch):
    rows = [
        {"prompt": f"{n}=", "answer": "1", "chosen": "12", "rejected": "a"}
        | {"steps": ["1", "2"], "first_error": first_error}
        for n in range(10)
        for first_error in (1, -1)
    ]
    data = str(tiny.write_jsonl(scratch / "rows.jsonl", rows))
    runs = defaultdict(list)

    def train(label, algorithm, overrides=()):
        config = _config(algorithm, data, scratch / label)
        for line in thinkrl.train(config, overrides, progress=False).metrics:
            for name in line:
                runs[f"metric {name}"].append(label)

    for name in built_in(ALGORITHM_REGISTRY):
        train(name, name)
    train("grpo+options", "grpo", OPTIONS | {"rewards": [own, "exact_match"]})
    train("sft+rank_head", "sft", RANK_HEAD)
    train("ppo+experts", "ppo", MIXTURE)
    with StandIn(MODEL) as server:
        vllm = {"url": server.url, "bridge_port": 0}
        served = {"rollout.sampler": "vllm", "rollout.vllm": vllm, "rollout.max_staleness": 1}
        train("grpo+vllm", "grpo", served)
    config = _config("grpo", data, scratch / "unused") | {"rewards": ["exact_match"]}
    figures = thinkrl.evaluate(config, out=scratch / "eval")["figures"]
    return (
        {name: f"in {{{', '.join(sorted(set(labels)))}}}" for name, labels in runs.items()}
        | {f"metric reward/code/{outcome}": "" for outcome in CodeOutcome}
        | {f"eval_figure {name}": "" for name in figures}
    )


def _config(algorithm, data, folder):
    config = {
        "model": {"name": str(MODEL), "device": "cpu"},
        "algorithm": {"name": algorithm},
        "data": {"train": data, "eval": data, "eval_rows": 2},
        "train": {"steps": 1, "save_every": None, "output_dir": str(folder)},
    }
    if algorithm in LOOPED:
        config["model"] |= {"name": "builtin:characters", "from_scratch": OURO}
    if algorithm == "distill":
        config["teacher"] = {"hint": "{answer}"}
    if ALGORITHM_REGISTRY[algorithm].data_kind == "prompts":
        config["rewards"] = [own]
        config["rollout"] = {"prompts_per_step": 2, "samples_per_prompt": 2, "max_new_tokens": 3}
    return config
