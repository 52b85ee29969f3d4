"""A step's minimum FLOPs: the matmuls with the weights, with no prefix computed twice."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workloads import AGENT_OBSERVED, Job

from thinkrl.utils.sequences import common_prefix_length


def least_flops(job: Job, answer_lengths: Sequence[float]) -> Iterator[float]:
    """Yield each step's FLOPs, given its mean completion length. Attention is not counted."""
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.model))
    trunk = model.num_parameters(exclude_embeddings=True)
    head = model.get_output_embeddings().weight.numel()

    def tokens(chats: list[list[dict[str, str]]], *, is_open: bool) -> int:
        rows = tokenizer.apply_chat_template(
            chats, add_generation_prompt=is_open, return_dict=False
        )
        rows = [[], *sorted(rows)]
        return sum(len(b) - common_prefix_length(a, b) for a, b in pairwise(rows))

    for step, length in enumerate(answer_lengths):
        rows = job.rows[step * job.rows_per_step :][: job.rows_per_step]
        prompts = tokens([row["prompt"] for row in rows], is_open=True)
        answers = length * job.rows_per_step * job.samples_per_prompt
        prompts += (job.turns - 1) * AGENT_OBSERVED * job.rows_per_step * job.samples_per_prompt
        if job.algorithm == "dpo":
            chats = [row["prompt"] + row[key] for row in rows for key in ("chosen", "rejected")]
            answers = tokens(chats, is_open=False) - prompts
        # For each weight and token: 2 to sample or to run the reference model, and 6 to train.
        yield 8 * (trunk * (prompts + answers) + head * answers)
