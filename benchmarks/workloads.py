"""The jobs that both frameworks run, described in terms that favour neither."""

import json
import re
import resource
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

Rows = Sequence[Mapping[str, Any]]

# Few-shot examples per question, prompts per step, samples per prompt, and new tokens.
GRPO_WORKLOADS = {"short": (3, 4, 8, 16), "reasoning": (0, 4, 8, 128), "long": (27, 2, 4, 64)}
# The limits of a group's completions in `tail`. Each is 1.39 times the one before.
TAIL_LENGTHS = [round(24 * 10 ** (n / 7)) for n in range(8)]
AGENT_TURNS, AGENT_TURN_LENGTH, AGENT_OBSERVED = 6, 24, 48
# With what SmolLM2's template writes around it, that is 48 tokens.
OBSERVATION = " ".join(["item"] * 38)
DPO_PAIRS, DPO_PAIRS_PER_STEP = 32, 8
GAIN = 0.2
# One row is enough to keep a CPU busy, and it is faster than 2, 4 or TRL's default of 8.
TRL_ON_A_CPU: dict[str, Any] = {"per_device_train_batch_size": 1}


@dataclass(frozen=True)
class Job:
    """One run: full fine-tuning with float32 weights, one update a step, and for GRPO no KL term.

    Attributes:
        rows: Chat rows, in the form that both frameworks read.
        rows_per_step: Prompts, or for DPO pairs.
        teacher: For distillation, the model whose reverse KL is minimised.
        turn_lengths: The completions of a step take these limits in turn. At its limit, a
            completion gets the stop token in place of what the model would draw.
        turns: With several, each but the last counts as a tool call, and gets `OBSERVATION`.
        device: `cpu` computes in float32, and `cuda` in bfloat16.
        held_out: Rows with an `answer`. With them, the reward is for that answer, and the job ends
            once it `has_gained`.
        stop_token: The id that a finished completion ends with.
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
    teacher: str | None = None
    turn_lengths: list[int] = field(default_factory=list)
    turns: int = 1
    learning_rate: float = 1e-6
    lr_schedule: str = "constant"
    seed: int = 0
    device: str = "cpu"
    held_out: list[dict[str, Any]] = field(default_factory=list)
    stop_token: int | None = None
    thinkrl: list[str] = field(default_factory=list)
    trl: dict[str, Any] = field(default_factory=dict)

    @property
    def reward(self) -> Callable[..., list[float]]:
        """The reward function, in the form that both frameworks call."""
        return self.right_answer if self.held_out else length_reward

    def right_answer(
        self, completions: Sequence[Any], completion_ids: Sequence[Any], answer: Any, **_: Any
    ) -> list[float]:
        """1 for a finished completion whose last number is right."""
        return [
            float(ids[-1] == self.stop_token and re.findall(r"\d+", m[0]["content"])[-1:] == [gold])
            for m, ids, gold in zip(completions, completion_ids, answer, strict=True)
        ]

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
    trl = TRL_ON_A_CPU | ({} if workload == "short" else {"cache_implementation": "static"})
    rows = chat_rows(prompts)
    return Job(model, rows, steps, num_prompts, "grpo", num_samples, new_tokens, trl=trl)


def distill_job(gsm8k: Rows, model: str, teacher: str, steps: int) -> Job:
    """Build distillation on the prompts and sizes of `short`."""
    return replace(grpo_job("short", gsm8k, model, steps), algorithm="distill", teacher=teacher)


def tail_job(gsm8k: Rows, model: str, steps: int) -> Job:
    """Build `reasoning` with completions whose lengths vary tenfold."""
    job = grpo_job("reasoning", gsm8k, model, steps)
    return replace(job, max_new_tokens=max(TAIL_LENGTHS), turn_lengths=TAIL_LENGTHS)


def agent_job(gsm8k: Rows, model: str, steps: int) -> Job:
    """Build episodes of several turns on the questions of `reasoning`."""
    job, total = grpo_job("reasoning", gsm8k, model, steps), AGENT_TURNS * AGENT_TURN_LENGTH
    return replace(job, max_new_tokens=total, turn_lengths=[AGENT_TURN_LENGTH], turns=AGENT_TURNS)


def dpo_job(pairs: Rows, model: str) -> Job:
    """Build one pass over the first of PandaLM's pairs."""
    rows = [
        {
            "prompt": [{"role": "user", "content": pair["prompt"]}],
            **{k: [{"role": "assistant", "content": pair[k]}] for k in ("chosen", "rejected")},
        }
        for pair in pairs[:DPO_PAIRS]
    ]
    steps = DPO_PAIRS // DPO_PAIRS_PER_STEP
    return Job(model, rows, steps, DPO_PAIRS_PER_STEP, "dpo", trl=TRL_ON_A_CPU)


def length_reward(completions: Sequence[Any], **_: Any) -> list[float]:
    """An arbitrary reward that varies within every group, so that neither side can skip work."""
    return [float(len(messages[0]["content"]) % 7) for messages in completions]


def has_gained(rewards: Sequence[float]) -> bool:
    """Whether the newest held-out reward is far enough above the first."""
    return round(rewards[-1] - rewards[0], 6) >= GAIN


def peak_memory(device: str) -> int:
    """Return this process's peak bytes: resident on a CPU, and allocated on a GPU."""
    if device == "cuda":
        import torch

        return torch.cuda.max_memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def write_result(
    path: str, version: str, steps: Rows, peak: int | None = None, rewards: Sequence[float] = ()
) -> None:
    """Store each step's `seconds`, `sampling` seconds and mean `length`, and held-out rewards."""
    result = {"version": version, "steps": steps, "peak": peak, "rewards": rewards}
    Path(path).write_text(json.dumps(result))
