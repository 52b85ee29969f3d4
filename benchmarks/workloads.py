"""The jobs that both frameworks run, described in terms that favour neither."""

import json
import resource
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

Rows = Sequence[Mapping[str, Any]]

# Worked examples before each question, prompts a step, samples a prompt, and new tokens.
GRPO_WORKLOADS = {"short": (3, 4, 8, 16), "reasoning": (0, 4, 8, 128), "long": (27, 2, 4, 64)}
DPO_PAIRS, DPO_PAIRS_PER_STEP = 32, 8


@dataclass(frozen=True)
class Job:
    """One run: full fine-tuning with float32 weights, one update a step, and for GRPO no KL term.

    Attributes:
        rows: Chat rows, in the form that both frameworks read.
        rows_per_step: Prompts, or for DPO pairs.
        device: `cpu` computes in float32, and `cuda` in bfloat16.
        thinkrl: Overrides of ThinkRL's defaults.
        trl: Arguments of TRL's config. They hold the fastest settings that fit in memory.
    """

    model: str
    rows: list[dict[str, Any]]
    steps: int
    rows_per_step: int
    algorithm: str = "grpo"
    samples_per_prompt: int = 1
    max_new_tokens: int = 0
    learning_rate: float = 1e-6
    device: str = "cpu"
    thinkrl: list[str] = field(default_factory=list)
    trl: dict[str, Any] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        """Write the job for a worker process."""
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: str) -> "Job":
        """Read what `save` wrote."""
        return cls(**json.loads(Path(path).read_text()))


def chat_rows(prompts: Sequence[str]) -> list[dict[str, Any]]:
    """Make each text a user's turn."""
    return [{"prompt": [{"role": "user", "content": text}]} for text in prompts]


def grpo_job(workload: str, gsm8k: Rows, model: str, steps: int) -> Job:
    """Build a workload from the first rows of GSM8K."""
    num_examples, num_prompts, num_samples, new_tokens = GRPO_WORKLOADS[workload]
    # In `long`, each prompt has examples of its own, so that the prompts share nothing.
    stride = num_examples * (workload == "long")
    first_question = num_examples + stride * steps * num_prompts
    prompts = []
    for number, row in enumerate(gsm8k[first_question:][: steps * num_prompts]):
        examples = "".join(
            f"Question: {e['question']}\nAnswer: {e['answer'].split('####')[-1].strip()}\n\n"
            for e in gsm8k[number * stride :][:num_examples]
        )
        question = row["question"]
        prompts.append(f"{examples}Question: {question}\nAnswer:" if examples else question)
    trl = {"per_device_train_batch_size": 1 if workload == "long" else 8}
    rows = chat_rows(prompts)
    return Job(model, rows, steps, num_prompts, "grpo", num_samples, new_tokens, trl=trl)


def dpo_job(pairs: Rows, model: str) -> Job:
    """Build one pass over the first of PandaLM's pairs."""
    rows = [
        {
            "prompt": [{"role": "user", "content": pair["prompt"]}],
            **{k: [{"role": "assistant", "content": pair[k]}] for k in ("chosen", "rejected")},
        }
        for pair in pairs[:DPO_PAIRS]
    ]
    steps, trl = DPO_PAIRS // DPO_PAIRS_PER_STEP, {"per_device_train_batch_size": 2}
    return Job(model, rows, steps, DPO_PAIRS_PER_STEP, "dpo", trl=trl)


def length_reward(completions: Sequence[Any], **_: Any) -> list[float]:
    """An arbitrary reward that leaves no group flat, so that neither side can skip work."""
    return [float(len(messages[0]["content"]) % 7) for messages in completions]


def write_result(path: str, job: Job, version: str, steps: Sequence[Mapping[str, float]]) -> None:
    """Store each step's `seconds`, `sampling` seconds and answer `length`, and the peak memory."""
    import torch

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    if job.device == "cuda":
        peak = torch.cuda.max_memory_allocated()
    Path(path).write_text(json.dumps({"version": version, "steps": steps, "peak": peak}))
