"""The `Rollout` in which the model and an environment take turns."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Episode, Message, Task, Trace
from thinkrl.environments.base import Environment, Step
from thinkrl.environments.dialect import Dialect
from thinkrl.environments.rollout import Groups, Seeds, answer_text
from thinkrl.sampling.sampler import Request, Sampler, SamplingParams
from thinkrl.utils.awaiting import result_of
from thinkrl.utils.errors import describe_exception
from thinkrl.utils.seeding import derive_seed
from thinkrl.utils.tokenizer import decode

_MAX_THREADS = 32


class MultiTurnRollout:
    """Plays each episode as one token sequence, in which only the model's own turns are trained.

    Sampled tokens stay as they are, and only what comes between them is encoded.
    `max_new_tokens` is the model's budget for the whole episode. An episode that runs out of
    tokens, turns or context is truncated.

    Args:
        make_environment: Makes the environment of one episode.
        renderer: The renderer of the tasks.
        dialect: The chat template's way of writing turns.
        max_turns: The most turns of the model.
        context_length: The most tokens in one sequence, if the model has a limit.
    """

    def __init__(
        self,
        make_environment: Callable[[], Environment],
        renderer: PromptRenderer,
        dialect: Dialect,
        max_turns: int,
        context_length: int | None,
    ) -> None:
        self._make_environment = make_environment
        self._renderer = renderer
        self._dialect = dialect
        self._max_turns = max_turns
        self._context_length = context_length or math.inf

    def __call__(
        self, tasks: Sequence[Task], sampler: Sampler, params: SamplingParams, seeds: Seeds
    ) -> Groups:
        """See `Rollout`. The next turns of all the episodes are sampled together."""
        groups = [
            [_Play(task, seed, own[0], params) for seed in own]
            for task, own in zip(tasks, seeds, strict=True)
        ]
        plays = [play for group in groups for play in group]
        with ThreadPoolExecutor(_MAX_THREADS, "thinkrl-environment") as threads:
            try:
                list(threads.map(partial(_guarded, self._reset), plays))
                while live := [play for play in plays if not play.is_over]:
                    traces = sampler.sample([self._request(play) for play in live])
                    for play, trace in zip(live, traces, strict=True):
                        self._take_turn(play, trace)
                    live = [play for play in live if not play.is_over]
                    list(threads.map(partial(_guarded, self._step), live))
            finally:
                list(threads.map(_Play.close, plays))
        return [[play.episode() for play in group] for group in groups]

    def _reset(self, play: "_Play") -> None:
        play.environment = self._make_environment()
        opening = result_of(play.environment.reset(dict(play.task.row.columns), play.group_seed))
        if opening is not None:
            play.begin(self._renderer.with_addition(play.task, opening))

    def _request(self, play: "_Play") -> Request:
        room = min(play.tokens_left, self._context_length - len(play.trace.token_ids))
        params = play.params.model_copy(update={"max_new_tokens": int(room)})
        seed = derive_seed(play.seed, play.num_turns) if play.num_turns else play.seed
        return Request(play.trace.token_ids, params, seed)

    def _take_turn(self, play: "_Play", sampled: Trace) -> None:
        context = decode(self._renderer.tokenizer, play.trace.token_ids)
        text = answer_text(self._renderer.tokenizer, sampled, play.params)
        play.add_turn(sampled)
        play.is_over = sampled.finish_reason == "length"
        play.messages.append(self._dialect.read(text, context))

    def _step(self, play: "_Play") -> None:
        step = result_of(play.environment.step(play.messages[-1]))
        if not isinstance(step, Step):
            raise TypeError(f"step must return a thinkrl.environments.Step, not {step!r:.60}")
        if step.reward is not None:
            play.rewards.append(float(step.reward))
        if step.observation is None:
            play.is_over = True
            return
        seen = step.observation
        messages = [{"role": "user", "content": seen}] if isinstance(seen, str) else seen
        is_closed = play.trace.finish_reason == "stop_token"
        stop_token = play.trace.token_ids[-1] if is_closed else None
        token_ids = self._dialect.between_turns(messages, stop_token)
        fits = len(play.trace.token_ids) + len(token_ids) < self._context_length
        if fits and play.tokens_left and play.num_turns < self._max_turns:
            play.add_observation(messages, token_ids)
        else:
            play.trace, play.is_over = replace(play.trace, finish_reason="length"), True


class _Play:
    """An episode that is being played."""

    environment: Environment

    def __init__(self, task: Task, seed: int, group_seed: int, params: SamplingParams) -> None:
        self.seed, self.group_seed, self.params = seed, group_seed, params
        self.tokens_left, self.num_turns, self.is_over = params.max_new_tokens, 0, False
        self.rewards: list[float] = []
        self.failure: str | None = None
        self.begin(task)

    def begin(self, task: Task) -> None:
        self.task, self.messages, length = task, list(task.messages), len(task.prompt_ids)
        self.trace = Trace(task.prompt_ids, (False,) * length, (0.0,) * length)

    def add_turn(self, sampled: Trace) -> None:
        self.trace = self.trace.continued_by(sampled)
        self.tokens_left -= sum(sampled.loss_mask)
        self.num_turns += 1

    def add_observation(self, messages: Sequence[Message], token_ids: Sequence[int]) -> None:
        trace, count = self.trace, len(token_ids)
        self.messages += messages
        self.trace = replace(
            trace,
            token_ids=(*trace.token_ids, *token_ids),
            loss_mask=trace.loss_mask + (False,) * count,
            sampler_logprobs=trace.sampler_logprobs and trace.sampler_logprobs + (0.0,) * count,
        )

    def close(self) -> None:
        # The episode is complete by now, and a fault in cleaning up should not cost its score.
        with suppress(Exception):
            result_of(self.environment.close())  # type: ignore[func-returns-value]

    def episode(self) -> Episode:
        silence = [] if self.num_turns else [{"role": "assistant", "content": ""}]
        return Episode(
            self.task,
            (*self.messages, *silence),
            (self.trace,),
            failures={} if self.failure is None else {"environment": self.failure},
            environment_reward=math.fsum(self.rewards),
        )


def _guarded(work: Callable[[_Play], None], play: _Play) -> None:
    try:
        work(play)
    except Exception as error:
        play.failure, play.is_over = describe_exception(error), True
