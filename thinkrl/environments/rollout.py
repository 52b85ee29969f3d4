"""The `Rollout` protocol, and its single-turn form."""

from collections.abc import Sequence
from typing import Protocol

from transformers import PreTrainedTokenizerBase

from thinkrl.data.records import Episode, Task, Trace
from thinkrl.sampling.sampler import Request, Sampler, SamplingParams
from thinkrl.utils.seeding import derive_seed
from thinkrl.utils.tokenizer import decode


class Rollout(Protocol):
    """Plays tasks out with a sampler."""

    def __call__(
        self,
        tasks: Sequence[Task],
        sampler: Sampler,
        params: SamplingParams,
        *,
        group_size: int,
        seed: int,
    ) -> list[list[Episode]]:
        """Return `group_size` unscored episodes for each task, in order."""


class SingleTurnRollout:
    """A `Rollout` in which the model answers once."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer

    def __call__(
        self,
        tasks: Sequence[Task],
        sampler: Sampler,
        params: SamplingParams,
        *,
        group_size: int,
        seed: int,
    ) -> list[list[Episode]]:
        """See `Rollout`."""
        requests = [
            Request(task.prompt_ids, params, derive_seed(seed, task_index, sample_index))
            for task_index, task in enumerate(tasks)
            for sample_index in range(group_size)
        ]
        traces = iter(sampler.sample(requests))
        return [
            [self._episode(task, next(traces), params) for _ in range(group_size)] for task in tasks
        ]

    def _episode(self, task: Task, trace: Trace, params: SamplingParams) -> Episode:
        token_ids = trace.completion_ids
        if trace.finish_reason == "stop_token":
            token_ids = token_ids[:-1]
        text = decode(self._tokenizer, token_ids)
        # The last token may run on past the stop string. It is trained whole, but not shown.
        ends = [text.index(stop) + len(stop) for stop in params.stop if stop in text]
        answer = {"role": "assistant", "content": text[: min(ends, default=len(text))]}
        return Episode(task, (*task.messages, answer), (trace,))
