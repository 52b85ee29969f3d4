"""A user's script for a launcher. Its adapter and its rows' order differ between the ranks."""

import os
import random
import sys

import peft
import torch
from transformers import AutoModelForCausalLM

import thinkrl
from tests import tiny


def watch(run, metrics):
    torch.save(tiny.flat_weights(run.model), run.output_dir / f"{os.environ['RANK']}.pt")
    if run.step == 2 and not run.is_main:
        run.stop()


if __name__ == "__main__":
    torch.manual_seed(rank := int(os.environ["RANK"]))
    base = AutoModelForCausalLM.from_pretrained(sys.argv[1])
    rows = [{"prompt": f"{n}+1="} for n in random.Random(rank).sample(range(20), 20)]
    config = {
        "model": peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")),
        "algorithm": "grpo",
        "data": {"train": rows},
        "rewards": [tiny.share_of_digits],
        "rollout": {"prompts_per_step": 2, "max_new_tokens": 4},
        "train": {"epochs": 1, "output_dir": sys.argv[2]},
    }
    thinkrl.train(config, callbacks=[watch])
