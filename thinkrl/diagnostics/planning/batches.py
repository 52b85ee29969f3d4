"""Made-up batches in the shape of a run's largest."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from thinkrl.data.batch import Batch
from thinkrl.data.records import Trace
from thinkrl.training.schema import Config, find_algorithm

_DEFAULT_PROMPT_LENGTH = 256


class StepShape(NamedTuple):
    """The sizes of a step in which every sequence is as long as it may be."""

    num_prompts: int
    group_size: int
    prompt_length: int
    completion_length: int

    @classmethod
    def of(cls, config: Config, context: int | None, prompt_length: int | None) -> "StepShape":
        """Read them from a config. `context` is the model's limit on a sequence."""
        prompt, rollout = prompt_length or _DEFAULT_PROMPT_LENGTH, config.rollout
        if config.is_online:
            groups = rollout.prompts_per_step, rollout.samples_per_prompt
            completion = min(rollout.max_new_tokens, (context or 2**62) - 1)
            return cls(*groups, min(prompt, (context or 2**62) - completion), completion)
        length = max(2, min(config.train.max_length, context or 2**62))
        prompt = min(prompt, length - 1 if prompt_length else length // 2)
        is_paired = find_algorithm(config.algorithm.name).data_kind == "pairs"
        return cls(config.train.batch_size, 1 + is_paired, prompt, length - prompt)

    @property
    def length(self) -> int:
        """The tokens in a sequence."""
        return self.prompt_length + self.completion_length

    @property
    def num_rows(self) -> int:
        """The sequences in the step."""
        return self.num_prompts * self.group_size


def made_up_batch(config: Config, shape: StepShape, num_rows: int, vocab_size: int) -> Batch:
    """Return the step's first rows. Completions share only their prompt, and rewards differ."""
    generator = np.random.default_rng(0)
    # The ends of a vocabulary hold special tokens, such as placeholders for images.
    tokens = generator.integers(vocab_size // 16, vocab_size // 2, (num_rows, shape.length))
    rows, start = np.arange(num_rows), shape.prompt_length
    tokens[:, :start] = tokens[rows - rows % shape.group_size, :start]
    mask = (False,) * start + (True,) * shape.completion_length
    traces = [
        _as_sampled(config, Trace(tuple(ids), mask), n) for n, ids in enumerate(tokens.tolist())
    ]
    constants = config.rollout.batch_columns(with_truncation=config.algorithm.scores_as_sampled)
    constants |= {"temperature": 1.0, "max_new_tokens": shape.completion_length}
    return Batch.from_traces(
        traces,
        rewards=torch.as_tensor(1.0 - rows % 2, dtype=torch.float32),
        group_ids=torch.as_tensor(rows // shape.group_size),
        truncated=torch.zeros(num_rows, dtype=torch.bool),
        **{k: torch.full((num_rows,), v) for k, v in constants.items() if config.is_online},
    )


def _as_sampled(config: Config, trace: Trace, row: int) -> Trace:
    """Add the columns that the run's rollout or its data would."""
    mask = trace.loss_mask
    has_labels = find_algorithm(config.algorithm.name).data_kind == "steps"
    if has_labels or config.step_scorer or config.rollout.tree_width:
        step_ids, rewards = tuple((row + 1) * m for m in mask), (0.0,) * (len(mask) - 1) + (1.0,)
        trace = replace(trace, step_ids=step_ids, step_rewards=rewards)
    if not config.is_online:
        return trace
    return replace(trace, sampler_logprobs=(0.0,) * len(mask), commit_steps=tuple(map(int, mask)))
