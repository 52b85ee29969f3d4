"""The base of every rollout, and its single-turn form."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Episode, Task, Trace, answered
from thinkrl.sampling.sampler import Request, Sampler, SamplingParams
from thinkrl.utils.seeding import derive_seed
from thinkrl.utils.tokenizer import decode

Seeds = Sequence[Sequence[int]]
"""For each task, the seed of each of its episodes."""
Groups = list[list[Episode]]
"""For each task, its episodes."""


class Rollout(ABC):
    """Turns tasks into episodes with a sampler. `rollout.method` names a subclass.

    Args:
        renderer: What rendered the tasks. A subclass passes it on, and takes its options after it.

    Attributes:
        tokenizer: The model's tokenizer.
        context_length: The most tokens in one sequence, if the model has a limit.
    """

    def __init__(self, renderer: PromptRenderer) -> None:
        self.renderer = renderer
        self.tokenizer, self.context_length = renderer.tokenizer, renderer.max_tokens

    @abstractmethod
    def __call__(
        self, tasks: Sequence[Task], sampler: Sampler, params: SamplingParams, seeds: Seeds
    ) -> Groups:
        """Return a group for each task, in order: an unscored episode for each of its seeds."""

    def check(self, task: Task) -> None:  # noqa: B027
        """Raise an `InputError` if the task could not be run. Runs before the model loads.

        :meta private:
        """

    def episode(self, task: Task, trace: Trace, params: SamplingParams) -> Episode:
        """Return the episode of one completion. Its calls of a row's tools are parsed, not run."""
        episode = answered(task, text := completion_text(self.tokenizer, trace, params), trace)
        tools = self.renderer.tools_for(task.row.columns)
        if not tools or not (calls := self.renderer.chat.read_calls(text, task.opening, tools)[1]):
            return episode
        turn = {**episode.messages[-1], "tool_calls": calls}
        return replace(episode, messages=(*task.messages, turn))


class SingleTurnRollout(Rollout):
    """Samples one completion for each episode."""

    def __call__(
        self, tasks: Sequence[Task], sampler: Sampler, params: SamplingParams, seeds: Seeds
    ) -> Groups:
        work = list(zip(tasks, seeds, strict=True))
        requests = [
            Request(t.prompt_ids, params, seed, images=t.images, group=own[0])
            for t, own in work
            for seed in own
        ]
        traces = iter(sampler.sample(requests))
        return [[self.episode(task, next(traces), params) for _ in own] for task, own in work]


def episode_seeds(seed: int, num_tasks: int, group_size: int) -> list[list[int]]:
    """Derive each episode's seed from its place, so that it does not matter which rank runs it."""
    return [[derive_seed(seed, task, i) for i in range(group_size)] for task in range(num_tasks)]


def turn_seed(seed: int, prompt_ids: Sequence[int], repeat: int = 0) -> int:
    """Derive a turn's seed from its episode's and its prompt, as turns may come in any order."""
    return derive_seed(seed, prompt_ids, repeat)


def completion_text(
    tokenizer: PreTrainedTokenizerBase, trace: Trace, params: SamplingParams
) -> str:
    """Return the text that a sampler wrote, without the stop token that ended it."""
    # Tokens that were inserted among the sampler's own are part of the text.
    own = np.flatnonzero(trace.array("loss_mask"))
    # A denoised trace goes on after its stop token, which is the last one to be trained.
    end = own[-1] if trace.finish_reason == "stop_token" else None
    text = decode(tokenizer, trace.array("token_ids")[own[0] : end].tolist())
    # The last token may run on past the stop string. It is trained whole, but not shown.
    ends = [text.index(stop) + len(stop) for stop in params.stop if stop in text]
    return text[: min(ends, default=len(text))]
