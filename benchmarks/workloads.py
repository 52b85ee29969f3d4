"""The jobs that both frameworks run, described in terms that favour neither."""

import json
import resource
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

NEW_TOKENS = {"short": 16, "reasoning": 128}
WORKED_EXAMPLES = {"short": 3, "reasoning": 0}


@dataclass(frozen=True)
class Job:
    """One GRPO run: float32, full fine-tuning, no KL term, one update per step."""

    model: str
    prompts: list[str]
    steps: int
    max_new_tokens: int
    prompts_per_step: int = 4
    samples_per_prompt: int = 8
    learning_rate: float = 1e-6

    def save(self, path: Path) -> None:
        """Write the job for a worker process."""
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: str) -> "Job":
        """Read what `save` wrote."""
        return cls(**json.loads(Path(path).read_text()))

    def rows(self) -> list[dict[str, Any]]:
        """The prompts as chat rows, in the form that both frameworks read."""
        return [{"prompt": [{"role": "user", "content": text}]} for text in self.prompts]


def make_job(workload: str, gsm8k: Sequence[Mapping[str, str]], model: str, steps: int) -> Job:
    """Build a workload from the first rows of GSM8K."""
    num_examples = WORKED_EXAMPLES[workload]
    examples = "".join(
        f"Question: {row['question']}\nAnswer: {row['answer'].split('####')[-1].strip()}\n\n"
        for row in gsm8k[:num_examples]
    )
    questions = [row["question"] for row in gsm8k[num_examples:][: steps * Job.prompts_per_step]]
    prompts = [f"{examples}Question: {text}\nAnswer:" if examples else text for text in questions]
    return Job(model, prompts, steps, NEW_TOKENS[workload])


def length_reward(completions: Sequence[Any], **_: Any) -> list[float]:
    """An arbitrary reward that leaves no group flat, so that neither side can skip work."""
    return [float(len(messages[0]["content"]) % 7) for messages in completions]


def write_result(path: str, version: str, seconds: list[float], lengths: list[float]) -> None:
    """Store a worker's step times and mean completion lengths with its peak resident memory."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes = peak if sys.platform == "darwin" else peak * 1024
    result = {"version": version, "seconds": seconds, "lengths": lengths, "peak": peak_bytes}
    Path(path).write_text(json.dumps(result))
