"""Plans each config for GPUs on the hardware that its header names, or the layouts of the manual.

    python benchmarks/plan_configs.py [NAME ...]
    python benchmarks/plan_configs.py --layouts

No weights are downloaded: a model is its sizes in published_models.yaml, or else its config on the
Hub. Figures are simulated.
"""

import argparse
import json
import re
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from transformers import AutoTokenizer

import thinkrl

HERE = Path(__file__).parent
CONFIGS = {
    path.stem: path
    for folder in ("models", "recipes")
    for path in sorted((HERE.parent / "configs" / folder).glob("*.yaml"))
    if b"--gpus" in path.read_bytes()
}
MODELS: dict[str, dict[str, Any]] = yaml.safe_load((HERE / "published_models.yaml").read_bytes())
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The model, the cards, the tokens of a sequence, and the keys of `train`.
LAYOUTS: list[tuple[str, int, int, dict[str, int]]] = [
    ("Qwen/Qwen3-8B", 4, 8192, {}),
    ("Qwen/Qwen3-8B", 8, 32768, {"context_parallel": 2}),
    ("Qwen/Qwen2.5-32B", 16, 20000, {}),
    ("Qwen/Qwen2.5-32B", 16, 20000, {"context_parallel": 2}),
    ("Qwen/Qwen2.5-32B", 16, 20000, {"tensor_parallel": 2}),
    ("Qwen/Qwen2.5-32B", 16, 131072, {"context_parallel": 8}),
    ("Qwen/Qwen2.5-32B", 32, 20000, {"context_parallel": 2, "replicas": 2}),
    ("Qwen/Qwen3-30B-A3B", 16, 8192, {"expert_parallel": 8}),
    ("Qwen/Qwen3-30B-A3B", 16, 32768, {"expert_parallel": 8, "context_parallel": 2}),
]


def save_config(name: str, folder: Path, **changes: Any) -> str:
    """Write the config of a published model, and return its folder."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps({"dtype": "bfloat16", **MODELS[name], **changes})
    )
    return str(folder)


def plan_config(path: Path, scratch: Path) -> bool:
    """Plan a config. A reward model that it names is taken to have the policy's size."""
    text = path.read_text(encoding="utf-8")
    gpus, memory, overrides = re.findall(r"--gpus (\d+) --gpu-memory (\d+)(.*)", text)[0]
    name = yaml.safe_load(text)["model"]["name"]
    policy, rater = scratch / "policy", scratch / "reward_model"
    if "runs/reward_model" in text:
        save_config(name, rater, architectures=["ForSequenceClassification"], num_labels=1)
        # A critic must read the policy's tokens.
        for folder in (rater, policy):
            AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    config = yaml.safe_load(text.replace("runs/reward_model/model", str(rater)))
    if name in MODELS:
        config["model"]["name"] = save_config(name, policy)
    return show(path.stem, thinkrl.load_config(config, overrides.split()), int(gpus), int(memory))


def plan_layout(name: str, gpus: int, tokens: int, layout: dict[str, int], scratch: Path) -> bool:
    """Plan GRPO without a KL term, sampled on a server."""
    rollout = {"prompts_per_step": 128, "samples_per_prompt": 8, "max_new_tokens": tokens - 256}
    config = {
        "model": save_config(name, scratch / "policy"),
        "algorithm": {"name": "grpo"},
        "data": {"train": "prompts.jsonl"},
        "rewards": ["math"],
        "rollout": {**rollout, "sampler": "vllm"},
        "train": {"distributed": "fsdp", **layout},
    }
    return show(f"{name}, {tokens:,} tokens, {layout}", config, gpus, 80)


def show(label: str, config: Any, gpus: int, memory: int) -> bool:
    """Print one line of a plan, and return whether the run fits."""
    started = time.perf_counter()
    plan = thinkrl.plan(config, gpus=gpus, gpu_memory=memory)
    usage, seconds = plan.usage, time.perf_counter() - started
    print(
        f"{label}: {'fits' if plan.fits else 'DOES NOT FIT'} {gpus} x {memory} GiB. A card: "
        f"{usage.updating / 2**30:.1f} GiB updating, {usage.sampling / 2**30:.1f} sampling. "
        f"A node's host: {usage.host / 1e9:.0f} GB. Planned in {seconds:.0f} s.",
        flush=True,
    )
    return plan.fits


def main() -> int:
    """Return 1 if anything does not fit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Such as gemma3 or dapo_paper. By default, all.")
    parser.add_argument("--layouts", action="store_true", help="Plan the manual's table instead.")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in CONFIGS]:
        parser.error(f"{unknown[0]} is not one of: {', '.join(CONFIGS)}")
    with TemporaryDirectory() as folder:
        if options.layouts:
            results = [plan_layout(*row, Path(folder)) for row in LAYOUTS]
        else:
            names = options.names or CONFIGS
            results = [plan_config(CONFIGS[name], Path(folder, name)) for name in names]
    return int(not all(results))


if __name__ == "__main__":
    raise SystemExit(main())
