"""How format_1/ was made. It is never made again: a new format gets a folder of its own.

    python -m tests.test_release.stored_run NEW_FOLDER

`start/` and `rows.jsonl` are the model and the data. `run/` ended after 2 steps, and `unbroken/`
holds the results of the same config run for 4. PPO is the algorithm with the most state.
`evaluation/` is what `thinkrl eval` wrote of `run/`.
"""

import contextlib
import shutil
import sys
from pathlib import Path

import thinkrl
from tests import tiny

STORED = Path(__file__).with_name("format_1")
CONFIG = {
    "model": {"name": "start", "device": "cpu"},
    "algorithm": {
        "name": "ppo",
        "learning_rate": 3e-3,
        "critic_learning_rate": 3e-3,
        # With the usual value, Adam would turn rounding in a tiny gradient into a whole step.
        "adam_eps": 1e-4,
        # Far above the KL, so that the coefficient falls at each step and a lost one shows.
        "kl_target": 1.0,
        "kl_horizon": 10,
        "minibatches": 2,
    },
    "data": {"train": "rows.jsonl"},
    "rewards": [{"name": "regex", "pattern": "[0-9k]"}],
    "rollout": {"prompts_per_step": 3, "samples_per_prompt": 2, "max_new_tokens": 4},
    "train": {"warmup_steps": 3, "save_every": 2, "eval_every": 2, "keep_best": False},
}


def store(folder):
    folder.mkdir()
    with contextlib.chdir(folder):
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        tiny.save_model("start", max_position_embeddings=256, **sizes)
        rows = [{"prompt": f"{a}+{b}="} for a in range(6) for b in range(7)]
        tiny.write_jsonl(Path("rows.jsonl"), rows)
        for name, steps in (("run", 2), ("unbroken", 4)):
            thinkrl.train(CONFIG, {"train.steps": steps, "train.output_dir": name})
            Path(name, ".lock").unlink(missing_ok=True)
            Path(name, "report.html").unlink()  # Nothing reads it.
        shutil.rmtree("unbroken/checkpoints")
        thinkrl.evaluate("run", {"rollout.temperature": 0}, out="evaluation")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
