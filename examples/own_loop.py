"""GRPO in a loop of your own, on a plain transformers model. It rewards short completions.

Usage: python own_loop.py [--model-name NAME] [--steps N] [--learning-rate RATE]
"""

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from thinkrl.registry import ALGORITHM_REGISTRY

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GROUP_SIZE, MAX_NEW_TOKENS = 8, 24


def main(
    model_name: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    steps: int = 8,
    learning_rate: float = 1e-5,
) -> None:
    """Sample with `generate`, and leave the loss and the optimiser to the algorithm."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    algorithm = ALGORITHM_REGISTRY["grpo"](model, learning_rate=learning_rate, kl_coef=0.0)

    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    prompt_length, eos = prompt["input_ids"].shape[1], tokenizer.eos_token_id
    # The gradient is unbiased only if tokens are drawn from the model's whole distribution.
    unbiased = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}

    for step in range(1, steps + 1):
        input_ids = model.generate(
            **prompt,
            **unbiased,
            do_sample=True,
            num_return_sequences=GROUP_SIZE,
            max_new_tokens=MAX_NEW_TOKENS,
            eos_token_id=eos,
            pad_token_id=eos,
        )
        is_answer = torch.arange(input_ids.shape[1]) >= prompt_length
        is_end = (input_ids == eos) & is_answer
        # A completion's first EOS is trained on, and the later ones are padding.
        attention_mask = is_end.cumsum(1) - is_end.long() == 0
        loss_mask = attention_mask & is_answer
        lengths = loss_mask.sum(1).float()
        batch = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "loss_mask": loss_mask,
            "rewards": -lengths,
            "group_ids": [0] * GROUP_SIZE,  # Completions for the same prompt are compared.
        }
        metrics = algorithm.training_step(batch)
        print(f"step {step}  length {lengths.mean():.1f}  grad_norm {metrics['grad_norm']:.2f}")


if __name__ == "__main__":
    typer.run(main)
