"""Show what ten times the prompts, and a large vocabulary, add to a step of `short`."""

import argparse
import sys
import tempfile
from dataclasses import replace

import torch
from running import HUB_GSM8K, MODEL, describe_machine, read_columns, run_job, summarise
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import Job, grpo_job

VOCABULARY = 150_000
# A float32 weight, its gradient and AdamW's two moments.
BYTES_PER_WEIGHT = 16


def save_with_large_vocabulary(name: str, folder: str) -> int:
    """Write the model with more tokens, and return how many weights that adds."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, before = AutoTokenizer.from_pretrained(name), model.num_parameters()
    model.resize_token_embeddings(VOCABULARY)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.num_parameters() - before


def measure(label: str, job: Job) -> tuple[float, float]:
    """Print and return a job's seconds a step, and its peak in GB."""
    result = run_job(job, "thinkrl") or sys.exit(1)
    seconds, peak = summarise(job, result, "seconds"), result["peak"] / 1e9
    print(f"{label:<24}{seconds:7.2f} s{peak:7.2f} GB", flush=True)
    return seconds, peak


def main() -> None:
    """Run the three jobs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=HUB_GSM8K, help="GSM8K's train split: a file or hub id")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=4, help="the first one is not counted")
    options = parser.parse_args()
    gsm8k = read_columns(options.data)
    print(describe_machine("cpu"))
    job = grpo_job("short", gsm8k, options.model, options.steps)
    seconds, peak = measure("short", job)

    longer = grpo_job("short", gsm8k, options.model, 10 * options.steps)
    larger = replace(job, rows=longer.rows, rows_per_step=10 * job.rows_per_step)
    many = measure("ten times the prompts", larger)
    print(f"  {many[0] / seconds:.1f} times the time, and {many[1] / peak:.2f} times the memory")

    with tempfile.TemporaryDirectory() as folder:
        added = save_with_large_vocabulary(options.model, folder) * BYTES_PER_WEIGHT / 1e9
        _, wide = measure(f"{VOCABULARY:,} tokens", replace(job, model=folder))
    print(f"  {wide - peak:.2f} GB more. The new weights, gradients and moments are {added:.2f} GB")


if __name__ == "__main__":
    main()
