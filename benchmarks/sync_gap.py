"""What the probe after a weight update sees, when vLLM is sent the right weights and faulty ones.

    thinkrl serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32
    python benchmarks/sync_gap.py

The trainer computes in the server's precision. The server is left with the right weights.
"""

import argparse
from collections.abc import Callable
from contextlib import closing
from functools import partial

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from thinkrl.integration.vllm_client import VLLMClient, VLLMConfig
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.sampling.vllm import VLLMSampler

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def zero_a_matrix(model: nn.Module) -> None:
    """Lose one tensor of a middle layer."""
    model.get_parameter("model.layers.15.mlp.down_proj.weight").zero_()


def move_every_weight(size: float, model: nn.Module) -> None:
    """Miss updates: AdamW moves each weight by about the learning rate, up or down."""
    torch.manual_seed(0)
    for weight in model.parameters():
        weight += size * torch.randn_like(weight).sign()


FAULTS: dict[str, Callable[[nn.Module], None]] = {
    "One matrix zeroed": zero_a_matrix,
    "Every weight off by 0.002": partial(move_every_weight, 2e-3),
    "Every weight off by 0.00002": partial(move_every_weight, 2e-5),
    "None": lambda _: None,
}


@torch.no_grad()
def main() -> None:
    """Print `sync/gap` for each fault."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    config = VLLMConfig(url=parser.parse_args().url, max_gap=1e9)
    with VLLMClient(config) as client:
        dtype = client.info().dtype
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    trainer = CausalPolicy(AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype))
    for version, (name, damage) in enumerate(FAULTS.items()):
        sent = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        damage(sent)
        sampler = VLLMSampler(
            CausalPolicy(sent),
            tokenizer,
            config,
            logprobs=lambda batch: trainer.score(batch).logprobs,
        )
        with closing(sampler):
            print(f"{name:30}{dtype}  {sampler.sync_weights(version)['sync/gap']:.2g}", flush=True)


if __name__ == "__main__":
    main()
