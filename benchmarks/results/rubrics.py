"""GRPO on a rubric that FLAN-T5 grades, against the same run with a coin as the judge.

The prompts do not name the rubric's items. Lists of words, which no run trains on, grade the
held-out completions and the judge itself.

python -m benchmarks.results.rubrics --seeds 3 4 5
"""

import random
import re
from pathlib import Path

import numpy as np

import thinkrl
from benchmarks.results.judge_server import flan_t5, serving
from benchmarks.results.runs import differences, train
from benchmarks.results.seeds import Figures, over_seeds, parser_for

MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 24
PLACES = (
    "park farm market garden forest station museum hill village bridge school zoo castle library "
    "meadow orchard valley campsite playground square"
)
HELD_OUT = "island mountain fair church ranch trail cottage stadium"
ASKS = ("In one short sentence, what did you see at the {} today?", "Describe a {} in a few words.")
RUBRIC = {
    "Does this text mention an animal?": (
        "animal wildlife livestock cattle bird cat dog puppy duck goose geese swan chicken cow "
        "horse sheep goat pig deer fox wolf bear lion rabbit squirrel fish frog butterfly bee "
        "butterflies eagle owl seagull dolphin elephant monkey zebra giraffe"
    ),
    "Does this text mention a colour?": (
        "red blue green white orange yellow gold golden silver black brown pink purple gray grey "
        "crimson emerald turquoise"
    ),
}


def sample(model: str | Path, seed: int) -> list[str]:
    """Return 96 completions of the held-out prompts, at temperature 1."""
    prompts = [ask.format(place) for place in HELD_OUT.split() for ask in ASKS]
    settings = {"rollout.max_new_tokens": NEW_TOKENS, "train.seed": seed}
    episodes = thinkrl.generate(None, settings, model=model, prompts=prompts, samples=6)
    return [episode.completion for episode in episodes]


def items_met(texts: list[str]) -> np.ndarray:
    """Return `[texts, items]`: whether the text has a word of the item's list."""
    patterns = [rf"\b({'|'.join(words.split())})s?\b" for words in RUBRIC.values()]
    return np.array([[bool(re.search(p, text.lower())) for p in patterns] for text in texts])


def measure(seed: int, folder: Path) -> Figures:
    """Return the judge's balanced accuracy, and the share of items that each model meets."""
    texts, coin = sample(MODEL, seed), random.Random(seed)
    truth = items_met(texts)
    verdicts = np.array([[flan_t5(text, item) for item in RUBRIC] for text in texts])
    # Item by item, so that knowing which item is commoner earns nothing.
    recalls = [(verdicts == truth).mean(0, where=truth == label) for label in (False, True)]
    figures = {"judge": np.mean(recalls)}
    figures["before"] = truth.mean()
    rows = [{"prompt": ask.format(place)} for place in PLACES.split() for ask in ASKS]
    for name, judge in (("rubric", flan_t5), ("coin", lambda *_: coin.random() < 0.5)):
        with serving(judge) as url:
            reward = {"name": "rubric", "url": url, "model": name, "max_concurrent": 1}
            config = {
                "model": {"name": MODEL},
                "algorithm": {"name": "grpo", "learning_rate": 5e-5, "kl_coef": 0.0},
                "data": {"train": rows, "eval": None},
                "rewards": [reward | {"rubric": list(RUBRIC), "method": "explicit"}],
                "rollout": {"prompts_per_step": 4, "max_new_tokens": NEW_TOKENS},
                "train": {"steps": 12},
            }
            model = train(config, seed, folder / name).model_dir
        figures[name] = items_met(sample(model, seed)).mean()
    return figures | differences(figures, ["rubric"], "coin")


if __name__ == "__main__":
    over_seeds(measure, parser_for(__doc__, "rubrics").parse_args())
