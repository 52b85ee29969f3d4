"""The errors that the memory-saving optimiser settings cause, as shares of the exact norm.

    python benchmarks/rounding.py --data gsm8k_train.jsonl

The gradients are SmolLM2-135M's, for the language-model loss of one question in each micro-batch.
"""

import argparse
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from transformers import AutoModelForCausalLM, AutoTokenizer

from thinkrl.engine.base import Trainable
from thinkrl.engine.config import OptimizerChoice, OptimizerConfig
from thinkrl.engine.ddp import DDPEngine
from thinkrl.engine.optimizers.building import OptimizerFactory

MODEL, COUNTS, LEARNING_RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", (64, 256, 1024), 1e-6


def gradients_of(texts: Iterable[str]) -> Iterator[Tensor]:
    """Yield each text's gradient for the matrices of a middle layer, flattened."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    matrices = [w.requires_grad_() for w in model.model.layers[15].parameters() if w.ndim == 2]
    for text in texts:
        ids = tokenizer(text, return_tensors="pt").input_ids
        yield parameters_to_vector(torch.autograd.grad(model(ids, labels=ids).loss, matrices))


def error(actual: Tensor, exact: Tensor) -> str:
    """Return the norm of the difference, as a percentage of the exact norm."""
    return f"{(actual.float() - exact).norm() / exact.norm():.1%}"


def optimizer_of(name: str, size: int) -> tuple[torch.optim.Optimizer, Tensor]:
    """Return the optimiser that a run would build, and its one weight, which starts at zero."""
    module = torch.nn.ParameterList([torch.zeros(size)])
    factory = OptimizerFactory(OptimizerConfig(), OptimizerChoice(name=name), 0)
    return DDPEngine({"policy": Trainable(module, LEARNING_RATE)}, factory).optimizer, module[0]


def main() -> None:
    """Sum the same gradients in two precisions, and step two optimisers with them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="GSM8K's rows, as JSONL.")
    lines = parser.parse_args().data.read_bytes().splitlines()[: max(COUNTS)]
    for count, gradient in enumerate(gradients_of(json.loads(x)["question"] for x in lines), 1):
        if count == 1:
            exact, rounded = torch.zeros_like(gradient), torch.zeros_like(gradient).bfloat16()
            optimizers = [optimizer_of(name, len(gradient)) for name in ("adamw_8bit", "adamw")]
        exact += gradient
        rounded += gradient.bfloat16()
        for optimizer, weight in optimizers:
            weight.grad = gradient.clone()
            optimizer.step()
        if count in COUNTS:
            moved = (weight.detach() for _, weight in optimizers)
            print(f"A bfloat16 sum of {count} micro-batches: {error(rounded, exact)}")
            print(f"The weights' change in {count} steps of adamw_8bit: {error(*moved)}")


if __name__ == "__main__":
    main()
