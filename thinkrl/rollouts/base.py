"""The `Rollout` protocol, and its single-turn form."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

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


class Rollout(Protocol):
    """Plays tasks out with a sampler."""

    def __call__(
        self, tasks: Sequence[Task], sampler: Sampler, params: SamplingParams, seeds: Seeds
    ) -> Groups:
        """Return a group for each task, in order: an unscored episode for each of its seeds."""


def episode_seeds(seed: int, num_tasks: int, group_size: int) -> list[list[int]]:
    """Address each episode's seed by its place, so that it does not matter which rank plays it."""
    return [[derive_seed(seed, task, i) for i in range(group_size)] for task in range(num_tasks)]


class SingleTurnRollout:
    """A `Rollout` in which the model answers once. Its calls of a row's tools are read, not run."""

    def __init__(self, renderer: PromptRenderer) -> None:
        self._renderer = renderer

    def __call__(
        self, tasks: Sequence[Task], sampler: Sampler, params: SamplingParams, seeds: Seeds
    ) -> Groups:
        work = list(zip(tasks, seeds, strict=True))
        requests = [
            Request(t.prompt_ids, params, seed, images=t.images) for t, own in work for seed in own
        ]
        traces = iter(sampler.sample(requests))
        return [[self._episode(task, next(traces), params) for _ in own] for task, own in work]

    def _episode(self, task: Task, trace: Trace, params: SamplingParams) -> Episode:
        renderer = self._renderer
        episode = answered(task, text := answer_text(renderer.tokenizer, trace, params), trace)
        tools = renderer.tools_for(task.row.columns)
        if not tools or not (calls := renderer.chat.read_calls(text, task.opening, tools)[1]):
            return episode
        turn = {**episode.messages[-1], "tool_calls": calls}
        return replace(episode, messages=(*task.messages, turn))


def answer_text(tokenizer: PreTrainedTokenizerBase, trace: Trace, params: SamplingParams) -> str:
    """Return the text that a sampler wrote, without the stop token that ended it."""
    # Tokens that were inserted among the sampler's own are part of the text.
    token_ids = trace.token_ids[trace.loss_mask.index(True) :]
    if trace.finish_reason == "stop_token":
        # A denoised trace goes on after its stop token, which is the last one to be trained.
        token_ids = token_ids[: -1 - trace.loss_mask[::-1].index(True)]
    text = decode(tokenizer, token_ids)
    # The last token may run on past the stop string. It is trained whole, but not shown.
    ends = [text.index(stop) + len(stop) for stop in params.stop if stop in text]
    return text[: min(ends, default=len(text))]
