"""The `Rollout` in which the model and an environment take turns."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from thinkrl.data.chat.format import Prompt
from thinkrl.data.chat.json_calls import UNREADABLE
from thinkrl.data.chat.messages import Conversation, Tool, normal_messages
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Episode, Message, Task, Trace
from thinkrl.environments.base import Environment, Step
from thinkrl.environments.rollout import Groups, Seeds, answer_text
from thinkrl.sampling.sampler import Request, Sampler, SamplingParams
from thinkrl.utils.awaiting import result_of
from thinkrl.utils.errors import InputError, describe_exception
from thinkrl.utils.seeding import derive_seed

_MAX_THREADS = 32


class MultiTurnRollout:
    """Plays episodes in which each of the model's turns follows its served prompt.

    Sampled tokens stay as they are. A turn extends the sequence so far if that is its prompt's
    start, and otherwise begins another trace, as where a template drops earlier reasoning.
    `max_new_tokens` is the model's budget for the whole episode. An episode that runs out of
    tokens, turns or context is truncated.

    Args:
        make_environment: Makes the environment of one episode.
        renderer: The renderer of the tasks.
        max_turns: The most turns of the model.
        context_length: The most tokens in one sequence, if the model has a limit.
    """

    def __init__(
        self,
        make_environment: Callable[[], Environment],
        renderer: PromptRenderer,
        max_turns: int,
        context_length: int | None,
    ) -> None:
        self._make_environment = make_environment
        self._renderer = renderer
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
        play.history = self._renderer.conversation(play.task.messages, play.task.row.columns)

    def _request(self, play: "_Play") -> Request:
        room = min(play.tokens_left, self._context_length - len(play.prompt.token_ids))
        params = play.params.model_copy(update={"max_new_tokens": int(room)})
        seed = derive_seed(play.seed, play.num_turns) if play.num_turns else play.seed
        return Request(play.prompt.token_ids, params, seed)

    def _take_turn(self, play: "_Play", sampled: Trace) -> None:
        play.text = answer_text(self._renderer.tokenizer, sampled, play.params)
        play.add_turn(sampled)
        play.is_over = sampled.finish_reason == "length"
        text, calls = self._renderer.chat.read_calls(*play.completion)
        with_calls = {"tool_calls": calls} if calls else {}
        play.messages.append({"role": "assistant", "content": text, **with_calls})

    def _step(self, play: "_Play") -> None:
        step = result_of(play.environment.step(self._renderer.chat.parse(*play.completion)))
        if not isinstance(step, Step):
            raise TypeError(f"step must return a thinkrl.environments.Step, not {step!r:.60}")
        if step.reward is not None:
            play.rewards.append(float(step.reward))
        if step.observation is None:
            play.is_over = True
            return
        seen = step.observation
        messages = [{"role": "user", "content": seen}] if isinstance(seen, str) else seen
        history, prompt = self._next_prompt(play, [_encodable(message) for message in messages])
        fits = len(prompt.token_ids) < self._context_length
        if fits and play.tokens_left and play.num_turns < self._max_turns:
            play.history, play.prompt = history, prompt
            play.messages += messages
        else:
            play.traces[-1], play.is_over = replace(play.traces[-1], finish_reason="length"), True

    def _next_prompt(self, play: "_Play", seen: list[Message]) -> tuple[Conversation, Prompt]:
        chat, earlier = self._renderer.chat, play.history.messages
        turn = chat.as_history(*play.completion)
        if all(call["function"]["name"] != UNREADABLE for call in turn.get("tool_calls", ())):
            history = play.history.with_messages(*earlier, *normal_messages([turn, *seen]))
            with suppress(InputError):
                return history, chat.prompt(history, start=len(earlier))
        # The template cannot write what the model did, such as two calls in one turn.
        turn = chat.as_history(play.text, play.prompt.opening, ())
        results = "\n".join(str(message["content"]) for message in normal_messages(seen))
        history = play.history.with_messages(*earlier, turn, {"role": "user", "content": results})
        return history, chat.prompt(history, start=len(earlier))


class _Play:
    """An episode that is being played.

    Attributes:
        history: What the chat template is given.
        prompt: Its rendering.
        text: What the model has written after that.
    """

    environment: Environment
    history: Conversation

    def __init__(self, task: Task, seed: int, group_seed: int, params: SamplingParams) -> None:
        self.seed, self.group_seed, self.params = seed, group_seed, params
        self.tokens_left, self.num_turns, self.is_over = params.max_new_tokens, 0, False
        self.rewards: list[float] = []
        self.failure: str | None = None
        self.text = ""
        self.begin(task)

    @property
    def completion(self) -> tuple[str, str, Sequence[Tool]]:
        """The arguments of `ChatFormat.parse` for the model's last turn."""
        return self.text, self.prompt.opening, self.history.tools

    def begin(self, task: Task) -> None:
        self.task, self.messages, length = task, list(task.messages), len(task.prompt_ids)
        self.prompt = Prompt(task.prompt_ids, task.opening)
        self.traces = [Trace(task.prompt_ids, (False,) * length, (0.0,) * length)]

    def add_turn(self, sampled: Trace) -> None:
        so_far = self.traces[-1].token_ids
        extends = self.prompt.token_ids[: len(so_far)] == so_far
        self.traces.append(self.traces.pop().continued_by(sampled) if extends else sampled)
        self.tokens_left -= sum(sampled.loss_mask)
        self.num_turns += 1

    def close(self) -> None:
        # The episode is complete by now, and a fault in cleaning up should not cost its score.
        with suppress(Exception):
            result_of(self.environment.close())  # type: ignore[func-returns-value]

    def episode(self) -> Episode:
        silence = [] if self.num_turns else [{"role": "assistant", "content": ""}]
        return Episode(
            self.task,
            (*self.messages, *silence),
            tuple(self.traces),
            opening=self.prompt.opening if self.num_turns else "",
            failures={} if self.failure is None else {"environment": self.failure},
            environment_reward=math.fsum(self.rewards),
        )


def _encodable(message: Message) -> Message:
    """A program's output may hold half of a Unicode pair."""
    content = message.get("content")
    is_text = isinstance(content, str)
    return (
        {**message, "content": str(content).encode(errors="replace").decode()}
        if is_text
        else message
    )


def _guarded(work: Callable[[_Play], None], play: _Play) -> None:
    try:
        work(play)
    except Exception as error:
        play.failure, play.is_over = describe_exception(error), True
