"""What a page may take for granted: the reader's own files, and runs that other pages make."""

import re
import shutil
from functools import partial
from pathlib import Path

import torch

import thinkrl
from tests import tiny
from tests.test_docs.blocks import ROOT
from thinkrl.config.files import read_config
from thinkrl.models.loading.scratch import character_tokenizer
from thinkrl.registry import TASK_REGISTRY

HUB_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "Qwen/Qwen2.5-0.5B-Instruct",
)

_NUM_ROWS = 20
_ROWS = [
    {"question": f"What is 10 + {n}?", "answer": str(10 + n), "solution": f"#### {10 + n}"}
    | {"completion": "23"}
    for n in range(10, 10 + _NUM_ROWS)
]
_TABLE = "question,answer\n" + "".join(f"{row['question']},{row['answer']}\n" for row in _ROWS)
_REWARDS = """
def correct(completion, answer, **row):
    return float(completion.strip() == answer)

def exact(completions, answer, **columns):
    return [float(text.strip() == gold) for text, gold in zip(completions, answer)]
"""


def save_model(folder):
    """Save a tiny model that is right now and then, as `check` refuses one that never is."""
    tokenizer = character_tokenizer()
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos")}
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    model = tiny.make_model(**sizes, **ids, initializer_range=0.05)
    sums = [(row["question"], row["answer"]) for row in _ROWS]
    built_in = TASK_REGISTRY["arithmetic"]("train")[:_NUM_ROWS]
    sums += [(row["prompt"], row["answer"]) for row in built_in]
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in sums]
    token_ids = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")["input_ids"]
    labels = torch.full_like(token_ids, -100)
    for row, chat in enumerate(chats):
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        answer = slice(len(prompt), len(prompt) + len(chat[1]["content"]) + 1)
        labels[row, answer] = token_ids[row, answer]
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(60):
        model(input_ids=token_ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def at_a_tiny_size(values):
    """Return a config with fewer steps, rows and tokens. Nothing else changes."""
    values = read_config(values, {"train.steps": 2, "data.eval_rows": 4})
    if train := values["data"].get("train"):
        places = [f".{n}" for n in range(len(train))] if isinstance(train, list | tuple) else [""]
        values = read_config(values, {f"data.train{at}.limit": _NUM_ROWS for at in places})
    if rollout := values.get("rollout"):
        length = min(rollout.get("max_new_tokens", 8), 8)
        values["rollout"] = {**rollout, "prompts_per_step": 2, "max_new_tokens": length}
    return values


def _train(config, path):
    values = read_config({"extends": config}, {"train.output_dir": str(path)})
    supply(values["model"]["name"])
    thinkrl.train(values, progress=False)


_ROW_FILES = ("answers", "gsm8k_test", "gsm8k_train", "math500", "problems", "prompts", "questions")
_GIVEN = {
    **{f"{name}.jsonl": partial(tiny.write_jsonl, rows=_ROWS) for name in _ROW_FILES},
    "questions.csv": lambda path: path.write_text(_TABLE),
    "export.csv": lambda path: path.write_text(f"Счёт\n2026\n{_TABLE}", encoding="cp1251"),
    "my_rewards.py": lambda path: path.write_text(_REWARDS),
    "grpo.yaml": partial(shutil.copy, ROOT / "configs/algos/grpo.yaml"),
    **{f"runs/{n}": partial(_train, n) for n in ("grpo", "grpo_lora", "ppo", "prm", "sft")},
    **{f"runs/{n}": partial(_train, f"recipes/{n}") for n in ("looped_cpu_sft", "looped_cpu")},
    "runs/seed0": partial(_train, "grpo"),
}


def supply(text):
    """Make each given file that `text` reads, unless the page has made its own."""
    inputs = re.sub(r"(--out |output_dir\W+)\S+", "", text).replace("seed*", "seed0")
    for name, make in _GIVEN.items():
        if re.search(rf"(?<![\w/]){re.escape(name)}\b", inputs) and not Path(name).exists():
            make(Path(name))
