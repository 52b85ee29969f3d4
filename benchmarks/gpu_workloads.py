"""GPU jobs that need no download: random weights in the shapes of Qwen2.5, and random letters."""

import random
from pathlib import Path
from string import ascii_letters

import torch
from tokenizers import pre_tokenizers
from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2Tokenizer
from workloads import Job, chat_rows

VOCAB_SIZE, PROMPTS, SAMPLES, NEW_TOKENS = 151_936, 8, 16, 512
# Hidden size, MLP size, layers and query heads. Both have 2 KV heads and tied embeddings.
SHAPES = {"0.5B": (896, 4864, 24, 14), "1.5B": (1536, 8960, 28, 12)}
# The rows that TRL trains on and generates at a time: powers of two, estimated to fit in 80 GB.
GPU_WORKLOADS = {
    "0.5B-512": (32, 128),
    "0.5B-4096": (8, 128),
    "1.5B-512": (8, 128),
    "1.5B-4096": (2, 64),
}


def save_random_model(size: str, folder: Path) -> None:
    """Write a model of that shape, with a tokenizer."""
    width, inner_width, num_layers, num_heads = SHAPES[size]
    config = Qwen2Config(
        vocab_size=VOCAB_SIZE,
        hidden_size=width,
        intermediate_size=inner_width,
        num_hidden_layers=num_layers,
        num_attention_heads=num_heads,
        num_key_value_heads=2,
        max_position_embeddings=32768,
        tie_word_embeddings=True,
        eos_token_id=0,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    _tokenizer().save_pretrained(folder)


def gpu_job(workload: str, folder: Path, steps: int) -> Job:
    """Build a workload such as `0.5B-512`. Its model is written under `folder`, once."""
    size, length = workload.split("-")
    if not (folder / size).exists():
        save_random_model(size, folder / size)
    rng = random.Random(0)
    prompts = ["".join(rng.choices(ascii_letters, k=int(length))) for _ in range(steps * PROMPTS)]
    trained, generated = GPU_WORKLOADS[workload]
    trl = {"per_device_train_batch_size": trained, "generation_batch_size": generated}
    model, rows = str(folder / size), chat_rows(prompts)
    return Job(model, rows, steps, PROMPTS, "grpo", SAMPLES, NEW_TOKENS, device="cuda", trl=trl)


def _tokenizer() -> Qwen2Tokenizer:
    """Without merges, each letter of a prompt is a token. Made-up words fill the vocabulary."""
    tokens = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"w{index}" for index in range(len(tokens), VOCAB_SIZE)]
    return Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[],
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    )
