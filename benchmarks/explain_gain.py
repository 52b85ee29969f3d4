"""Tell apart the quickstart's gain in answering briefly from its gain in arithmetic.

Usage: explain_gain.py MODEL... (the starting model, then trained ones)
"""

import re
import sys

from thinkrl.data.tasks.arithmetic import arithmetic
from thinkrl.models import CausalPolicy
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.source import ModelSource
from thinkrl.peft.adapters import load_for_inference
from thinkrl.sampling import LocalSampler, Request, SamplingParams
from thinkrl.utils.tokenizer import decode, encode, render_chat

NUM_PROBLEMS = 200


def accuracy_when_prompted(name: str) -> float:
    """Prefill each completion with "120 + 15 =", so that only the number is left to the model."""
    source = ModelSource.open(ModelConfig(name=name))
    tokenizer, rows = source.tokenizer, arithmetic("eval")[:NUM_PROBLEMS]
    requests = []
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        start = row["prompt"].removeprefix("What is ").replace("?", " =")
        text = render_chat(tokenizer, chat, add_generation_prompt=True) + start
        prompt_ids = tuple(encode(tokenizer, text, templated=True))
        requests.append(Request(prompt_ids, SamplingParams(max_new_tokens=6, temperature=0)))
    traces = LocalSampler(CausalPolicy(load_for_inference(source)), tokenizer).sample(requests)
    numbers = [re.findall(r"\d+", decode(tokenizer, trace.completion_ids)) for trace in traces]
    return sum(n[:1] == [row["answer"]] for n, row in zip(numbers, rows, strict=True)) / len(rows)


if __name__ == "__main__":
    for model in sys.argv[1:]:
        print(f"{accuracy_when_prompted(model):.3f}  {model}", flush=True)
