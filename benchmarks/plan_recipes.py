"""Plans each recipe for GPUs on the hardware that its header names, or the layouts of the manual.

    python benchmarks/plan_recipes.py [NAME ...]
    python benchmarks/plan_recipes.py --layouts

No weights are downloaded: each model is a config with its published sizes. Figures are simulated.
"""

import argparse
import re
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from transformers import AutoConfig, AutoTokenizer

import thinkrl
import thinkrl.models.diffusion.architectures

RECIPES = Path(__file__).parents[1] / "configs" / "recipes"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
_QWEN_7B = ("qwen2", 3584, 18944, 28, 28, 4, 152064)
_DREAM = ("Dream", *_QWEN_7B[1:], 131072, {"mask_token_id": 151666})
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
# The type, the `_KEYS`, the vocabulary, the context, and anything else.
MODELS: dict[str, tuple[Any, ...]] = {
    "Qwen/Qwen2.5-32B": ("qwen2", 5120, 27648, 64, 40, 8, 152064, 131072, {}),
    "Qwen/Qwen2.5-7B": (*_QWEN_7B, 131072, {}),
    "Qwen/Qwen2.5-7B-Instruct": (*_QWEN_7B, 32768, {}),
    "Qwen/Qwen2.5-Math-7B": (*_QWEN_7B, 4096, {}),
    "Qwen/Qwen3-8B": ("qwen3", 4096, 12288, 36, 32, 8, 151936, 40960, {}),
    "Qwen/Qwen3-30B-A3B": (
        *("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, 40960),
        {"head_dim": 128, **_EXPERTS},
    ),
    "Dream-org/Dream-v0-Instruct-7B": _DREAM,
    "runs/diffusion_code_sft/model": (*_DREAM[:-1], {**_DREAM[-1], "rank_margin": 0.5}),
    "deepseek-ai/deepseek-math-7b-instruct": ("llama", 4096, 11008, 30, 32, 32, 102400, 4096, {}),
    "mistralai/Mistral-7B-v0.1": ("mistral", 4096, 14336, 32, 32, 8, 32000, 32768, {}),
}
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
    kind, *sizes, vocabulary, context, others = MODELS[name]
    settings = dict(zip(_KEYS.split(), sizes, strict=True)) | others | changes
    AutoConfig.for_model(
        kind, vocab_size=vocabulary, max_position_embeddings=context, dtype="bfloat16", **settings
    ).save_pretrained(folder)
    return str(folder)


def plan_recipe(path: Path, scratch: Path) -> bool:
    """Plan a recipe. A reward model that it names is taken to have the policy's size."""
    text = path.read_text(encoding="utf-8")
    gpus, memory, overrides = re.findall(r"--gpus (\d+) --gpu-memory (\d+)(.*)", text)[0]
    name = yaml.safe_load(text)["model"]["name"]
    rater = scratch / "reward_model"
    save_config(name, rater, architectures=["ForSequenceClassification"], num_labels=1)
    # A critic must read the policy's tokens.
    for folder in (rater, scratch / "policy") if "runs/reward_model" in text else ():
        AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    config = yaml.safe_load(text.replace("runs/reward_model/model", str(rater)))
    config["model"]["name"] = save_config(name, scratch / "policy")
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
    parser.add_argument("names", nargs="*", help="Recipes, such as dapo_paper. By default, all.")
    parser.add_argument("--layouts", action="store_true", help="Plan the manual's table instead.")
    options = parser.parse_args()
    paths = [RECIPES / f"{name}.yaml" for name in options.names]
    with TemporaryDirectory() as folder:
        if options.layouts:
            results = [plan_layout(*row, Path(folder)) for row in LAYOUTS]
        else:
            paths = paths or [p for p in sorted(RECIPES.iterdir()) if b"--gpus" in p.read_bytes()]
            results = [plan_recipe(path, Path(folder, path.stem)) for path in paths]
    return int(not all(results))


if __name__ == "__main__":
    raise SystemExit(main())
