"""The classic pipeline on distilgpt2: SFT, pairs, a reward model, and then PPO, GRPO and DPO.

The task is to finish the opening of a review favourably. The SST-2 classifier labels the pairs, and
grades each checkpoint; no policy trains on it. transformers samples and scores those checkpoints,
so TRL's are measured just as ThinkRL's are.

python -m benchmarks.results.classic --trl-python .venv-trl/bin/python
"""

import json
import random
import re
import shutil
import subprocess
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

import thinkrl
from benchmarks.results.classic_grading import NEW_TOKENS, positivity, reward_and_kl
from benchmarks.results.plots import curve, plotting
from benchmarks.results.runs import Settings, train
from benchmarks.results.seeds import Figures, over_seeds, parser_for

MODEL = "distilbert/distilgpt2"
OPENINGS = ("The", "This", "I thought the", "In the end, the", "Honestly, the", "For me, the")
SUBJECTS = (
    "film movie story plot acting ending script cast music dialogue book novel show series episode "
    "sequel director album song concert play game meal food service hotel room trip course talk"
)
VERBS = ("was", "is", "felt", "seemed", "turned out", "has been", "looks", "made me")
STEPS, SAVE_EVERY, PAIRS_PER_STEP = 24, 8, 16
SAVED = range(SAVE_EVERY, STEPS + 1, SAVE_EVERY)
# What both frameworks are given.
SHARED = {"learning_rate": 3e-5, "kl_coef": 0.05, "beta": 0.3, "prompts": 8, "samples": 4}
METHODS = ("PPO", "GRPO", "DPO", "TRL's GRPO", "TRL's DPO")


def sample(model: str | Path, prompts: list[str], count: int, seed: int) -> list[list[str]]:
    """Return each prompt's completions."""
    settings = {"rollout.max_new_tokens": NEW_TOKENS, "train.seed": seed}
    episodes = thinkrl.generate(None, settings, model=model, prompts=prompts, samples=count)
    texts = [episode.completion for episode in episodes]
    return [texts[start : start + count] for start in range(0, len(texts), count)]


def learn_to_end(prompts: list[str], seed: int, folder: Path) -> Path:
    """SFT on the base model's own first sentences, which teaches it to stop after one."""
    found = zip(prompts, sample(MODEL, prompts, 1, seed), strict=True)
    ends = ((prompt, re.match(r" [^.!\n]{8,}[.!]", text)) for prompt, (text,) in found)
    config = {
        "model": {"name": MODEL},
        "algorithm": {"name": "sft", "learning_rate": 5e-5},
        "data": {"train": [{"prompt": p, "completion": m[0]} for p, m in ends if m], "eval": None},
        "train": {"epochs": 1, "batch_size": 16, "lr_schedule": "linear"},
    }
    return train(config, seed, folder).model_dir


def label_pairs(model: Path, prompts: list[str], seed: int) -> list[dict[str, str]]:
    """Return model-labelled pairs, without those whose two completions are about as favourable."""
    pairs = []
    for prompt, texts in zip(prompts, sample(model, prompts, 3, seed), strict=True):
        scores = positivity([prompt + text for text in texts])
        if np.ptp(scores) > 0.5:
            chosen, rejected = texts[np.argmax(scores)], texts[np.argmin(scores)]
            pairs.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return pairs


def configs(sft: Path, reward_model: Path, prompts: list[str], pairs: list) -> dict[str, Settings]:
    """Return ThinkRL's runs."""
    rate, kl = {"learning_rate": SHARED["learning_rate"]}, {"kl_coef": SHARED["kl_coef"]}
    sizes = {"prompts_per_step": SHARED["prompts"], "samples_per_prompt": SHARED["samples"]}
    online = {
        "model": {"name": sft},
        "data": {"train": [{"prompt": prompt} for prompt in prompts], "eval": None},
        "rewards": [{"name": "reward_model", "model": reward_model}],
        "rollout": {"max_new_tokens": NEW_TOKENS, **sizes},
    }
    critic = {"critic_model": str(reward_model), "critic_learning_rate": 3e-5}
    return {
        "PPO": online | {"algorithm": {"name": "ppo", **rate, **kl, **critic}},
        "GRPO": online | {"algorithm": {"name": "grpo", **rate, **kl}},
        "DPO": {
            "model": {"name": sft},
            "algorithm": {"name": "dpo", "beta": SHARED["beta"], **rate},
            "data": {"train": pairs, "eval": None},
            "train": {"batch_size": PAIRS_PER_STEP},
        },
    }


def save_often(run: thinkrl.RunState, _: object) -> None:
    """Write the model where TRL writes its own."""
    if run.step % SAVE_EVERY == 0:
        run.model.save_pretrained(run.output_dir / f"checkpoint-{run.step}")


def measure(trl_python: str, seed: int, folder: Path) -> Figures:
    """Run the pipeline, and grade each checkpoint on held-out prompts."""
    prompts = [" ".join(words) for words in product(OPENINGS, SUBJECTS.split(), VERBS)]
    random.Random(0).shuffle(prompts)
    held_out, prompts = prompts[:192], prompts[192:]
    sft = learn_to_end(prompts[:768], seed, folder / "sft")
    pairs = label_pairs(sft, prompts[:960], seed)
    config = {
        "model": {"name": sft},
        "algorithm": {"name": "reward_model", "learning_rate": 1e-4, "center_coef": 0.01},
        "data": {"train": pairs[150:], "eval": pairs[:150]},
        "train": {"epochs": 1, "batch_size": 16, "lr_schedule": "linear", "eval_every": 1000},
    }
    scorer = train(config, seed, folder / "reward_model")
    figures = {"pairs": len(pairs), "reward model": scorer.eval_after["eval/accuracy"]}
    figures["length"] = scorer.eval_after["eval/length_accuracy"]
    figures["SFT: reward"], figures["SFT: KL"] = reward_and_kl(sft, sft, held_out, seed)
    own = configs(sft, scorer.model_dir, prompts, pairs[150:])
    job = SHARED | {"model": str(sft), "reward_model": str(scorer.model_dir), "seed": seed}
    job |= {"steps": STEPS, "save_every": SAVE_EVERY, "new_tokens": NEW_TOKENS}
    job |= {"pairs_per_step": PAIRS_PER_STEP}
    for name in METHODS:
        out = folder / name
        if name in own:
            train(own[name], seed, out, {"train.steps": STEPS}, callbacks=[save_often])
        else:
            rows = own[name.removeprefix("TRL's ")]["data"]["train"]
            command = [trl_python, Path(__file__).with_name("classic_trl.py"), out]
            subprocess.run(command, input=json.dumps(job | {"rows": rows}), text=True, check=True)
        for step in SAVED:
            reward, kl = reward_and_kl(out / f"checkpoint-{step}", sft, held_out, seed)
            figures |= {f"{name}, {step}: reward": reward, f"{name}, {step}: KL": kl}
            shutil.rmtree(out / f"checkpoint-{step}")
    return figures


def plot(values: dict[str, np.ndarray], path: Path) -> None:
    """Draw reward against KL, with 95% intervals of the reward over the seeds."""
    with plotting(path, "KL from the SFT model, per completion", "P(positive)") as axes:
        for name in METHODS:
            points = ["SFT", *(f"{name}, {step}" for step in SAVED)]
            kls, rewards = ([values[f"{at}: {of}"] for at in points] for of in ("KL", "reward"))
            curve(axes, kls, rewards, label=name, linestyle="--" if "TRL" in name else "-")


if __name__ == "__main__":
    parser = parser_for(__doc__, "classic")
    parser.add_argument("--trl-python", required=True, help="a Python that has TRL")
    flags = parser.parse_args()
    plot(over_seeds(partial(measure, flags.trl_python), flags), flags.out / "classic.png")
