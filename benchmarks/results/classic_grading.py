"""Grading the classic pipeline's checkpoints, with transformers alone."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Pipeline, pipeline

CLASSIFIER, NEW_TOKENS = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", 20


@cache
def classifier() -> Pipeline:
    """Load it once."""
    return pipeline("text-classification", CLASSIFIER, device="cpu")


def positivity(texts: list[str]) -> np.ndarray:
    """Return the classifier's probability that each text is positive."""
    found = classifier()(texts, batch_size=32)
    return np.array([f["score"] if f["label"] == "POSITIVE" else 1 - f["score"] for f in found])


@torch.no_grad()
def reward_and_kl(policy: Path, sft: Path, prompts: list[str], seed: int) -> tuple[float, float]:
    """Sample a completion of each prompt, and return their mean reward and KL(policy, SFT)."""
    tokenizer = AutoTokenizer.from_pretrained(sft, padding_side="left")
    tokenizer.pad_token, stop = tokenizer.eos_token, tokenizer.eos_token_id
    model, start_model = (AutoModelForCausalLM.from_pretrained(path) for path in (policy, sft))
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW_TOKENS, "pad_token_id": stop}
    torch.manual_seed(seed)
    texts, total = [], 0.0
    for start in range(0, len(prompts), 64):
        inputs = tokenizer(prompts[start : start + 64], padding=True, return_tensors="pt")
        drawn = model.generate(
            **inputs, **sampling, return_dict_in_generate=True, output_logits=True
        )
        ids = drawn.sequences
        texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
        stops = ids[:, inputs.input_ids.shape[1] :] == stop
        is_drawn = stops.cumsum(1) - stops.long() == 0
        mask = torch.cat([inputs.attention_mask, is_drawn], 1)[:, :-1]
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        given = {"attention_mask": mask, "position_ids": positions, "use_cache": False}
        own = torch.stack(drawn.logits, 1)[is_drawn]
        reference = start_model(ids[:, :-1], logits_to_keep=stops.shape[1], **given).logits[
            is_drawn
        ]
        # Summed over the vocabulary at each token, which has less variance than the log-ratio.
        own, reference = own.log_softmax(1), reference.log_softmax(1)
        total += (own.exp() * (own - reference)).sum().item()
    return positivity(texts).mean(), total / len(prompts)
