"""KL-regularised RL and DPO against the closed form of their optimum.

A policy that earns a 0/1 reward with probability p at the start must converge to
p e^(1/b) / (p e^(1/b) + 1 - p) under the KL coefficient b. The control is GRPO's usual k3 in the
loss, whose optimum is another. Probabilities are exact: every completion is scored by transformers.

python -m benchmarks.results.theory --seeds 3 4 5
"""

import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import thinkrl
from benchmarks.results.plots import plotting
from benchmarks.results.seeds import Figures, over_seeds, parser_for

TOKENS, EOS, LENGTH = [".", "a", "b", "c"], 0, 3
# Under RoPE, "c" and "cc" have the same state, so after one letter the optimum is out of reach.
PROMPT = "bc"
COEFFICIENTS = (0.5, 1.0, 2.0)
IN_THE_REWARD = {"kl_in": "reward", "advantage_scale": "none"}
# A mean over each completion's own tokens would weigh short completions more.
GRPO = {"name": "grpo", "aggregation": "sequence_sum"}
METHODS: dict[str, dict[str, Any]] = {
    "PPO": {"name": "ppo", "critic_learning_rate": 1e-2, **IN_THE_REWARD},
    "RLOO": {"name": "rloo"},
    "REINFORCE": {"name": "reinforce"},
    "GRPO": GRPO | IN_THE_REWARD,
    "DPO": {"name": "dpo"},
    "GRPO, k3 in the loss": GRPO | {"advantage_scale": "none"},
}
# Of every 15 comparisons, a rewarded completion wins 11. Bradley-Terry's gap is then about 1.
WINS, LOSSES = 11, 4


def is_rewarded(completion: str) -> float:
    """1 if the last letter is an `a`, so that both the letters and the length matter."""
    return float(completion.rstrip(".").endswith("a"))


def optimum(start: float, coefficient: float, gap: float = 1.0) -> float:
    """Return the chance of the higher of two rewards, `gap` apart, under the best policy."""
    weighted = start * math.exp(gap / coefficient)
    return weighted / (weighted + 1 - start)


def make_model(seed: int) -> tuple[LlamaForCausalLM, PreTrainedTokenizerFast]:
    """Return a random model over the four tokens, with its tokenizer."""
    backend = Tokenizer(models.WordLevel({token: n for n, token in enumerate(TOKENS)}, "."))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    ids = {"vocab_size": len(TOKENS), "bos_token_id": None, "eos_token_id": EOS}
    torch.manual_seed(seed)
    config = LlamaConfig(num_hidden_layers=2, initializer_range=0.1, **sizes, **ids)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=TOKENS[EOS])
    return LlamaForCausalLM(config), tokenizer


@torch.no_grad()
def chance_of_reward(model: LlamaForCausalLM, completions: Sequence[str]) -> float:
    """Return the rewarded share of the probability that these completions have."""
    chances = []
    for completion in completions:
        ids = torch.tensor([TOKENS.index(token) for token in PROMPT + completion])
        logprobs = model(ids[None, :-1]).logits[0, len(PROMPT) - 1 :].log_softmax(1)
        chances.append(logprobs.gather(1, ids[len(PROMPT) :, None]).sum().exp().item())
    return float(np.average([*map(is_rewarded, completions)], weights=chances))


def words(length: int) -> list[str]:
    """Return every string of so many letters."""
    return ["".join(letters) for letters in product(TOKENS[1:], repeat=length)]


def converge(
    method: str, coefficient: float, seed: int, folder: Path, steps: int = 200
) -> tuple[float, float, float]:
    """Train, and return the chance of the reward at the start, at the end, and in theory."""
    model, tokenizer = make_model(seed)
    train = {"steps": steps, "lr_schedule": "linear", "seed": seed, "output_dir": folder}
    config: dict[str, Any] = {
        "model": {"name": model, "tokenizer": tokenizer, "device": "cpu"},
        "algorithm": {**METHODS[method], "learning_rate": 3e-3},
        "data": {"eval": None},
        "train": {**train, "save_every": None},
    }
    if method == "DPO":
        # Its loss says nothing of completions that no pair holds, so only these are counted.
        completions, gap = [f"{word}." for word in words(2)], math.log(WINS / LOSSES)
        pairs = [(a, b) for a, b in product(words(2), repeat=2) if is_rewarded(a) > is_rewarded(b)]
        pairs = pairs * WINS + [pair[::-1] for pair in pairs] * LOSSES
        config["data"]["train"] = [{"prompt": PROMPT, "chosen": a, "rejected": b} for a, b in pairs]
        config["algorithm"]["beta"], config["train"]["batch_size"] = coefficient, len(pairs)
    else:
        completions, gap = [f"{w}." for n in range(LENGTH) for w in words(n)] + words(LENGTH), 1.0
        config["data"]["train"], config["rewards"] = [{"prompt": PROMPT}] * 4, [is_rewarded]
        config["rollout"] = {"samples_per_prompt": 16, "max_new_tokens": LENGTH}
        config["algorithm"]["kl_coef"] = coefficient
    start = chance_of_reward(model, completions)
    thinkrl.train(config, progress=False)
    return start, chance_of_reward(model, completions), optimum(start, coefficient, gap)


def measure(seed: int, folder: Path) -> Figures:
    """Run each method with each coefficient."""
    figures = {}
    for method, coefficient in product(METHODS, COEFFICIENTS):
        name = f"{method}, b = {coefficient}"
        start, end, expected = converge(method, coefficient, seed, folder / name)
        figures |= {f"{name}: start": start, f"{name}: end": end, f"{name}: error": end - expected}
    return figures


def plot(values: dict[str, np.ndarray], path: Path) -> None:
    """Draw where each run ended against where it should."""
    with plotting(path, "Chance of the reward, by the closed form", "After training") as axes:
        axes.axline((0.5, 0.5), slope=1, color="0.7", linewidth=1, zorder=0)
        for method, marker in zip(METHODS, "os^Dvx", strict=True):
            ends, errors = (
                np.concatenate([values[f"{method}, b = {b}: {key}"] for b in COEFFICIENTS])
                for key in ("end", "error")
            )
            axes.plot(ends - errors, ends, marker, label=method, fillstyle="none")


if __name__ == "__main__":
    flags = parser_for(__doc__, "theory").parse_args()
    plot(over_seeds(measure, flags), flags.out / "theory.png")
