"""The `Rollout` in which the model and an environment take turns."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from thinkrl.data.chat.format import Prompt
from thinkrl.data.chat.json_calls import UNREADABLE
from thinkrl.data.chat.messages import Conversation, Tool, normal_messages
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Episode, Message, Task, Trace
from thinkrl.environments.base import Environment, Step
from thinkrl.environments.tools import ToolEnvironment
from thinkrl.rollouts.base import Groups, Seeds, answer_text
from thinkrl.sampling.sampler import Request, Sampler, SamplingParams
from thinkrl.utils.awaiting import result_of
from thinkrl.utils.deadlines import DEFAULT_DEADLINE, DeadlineError, call_on_workers
from thinkrl.utils.errors import InputError, describe_exception
from thinkrl.utils.limits import MAX_REWARD
from thinkrl.utils.reasoning import end_of_reasoning
from thinkrl.utils.seeding import derive_seed
from thinkrl.utils.workers import Worker

_MAX_CONCURRENT_CALLS = 32
_SECONDS_TO_CLOSE_ON_A_STOP = 2.0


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
        deadline: The most seconds for one call of an environment.
    """

    def __init__(
        self,
        make_environment: Callable[[], Environment],
        renderer: PromptRenderer,
        max_turns: int,
        context_length: int | None,
        deadline: float = DEFAULT_DEADLINE,
    ) -> None:
        self._make_environment = make_environment
        self._renderer = renderer
        self._max_turns = max_turns
        self._context_length = context_length or math.inf
        self._deadline = deadline

    def __call__(
        self, tasks: Sequence[Task], sampler: Sampler, params: SamplingParams, seeds: Seeds
    ) -> Groups:
        """See `Rollout`. The next turns of all the episodes are sampled together."""
        groups = [
            [_EpisodeState(task, seed, own[0], params) for seed in own]
            for task, own in zip(tasks, seeds, strict=True)
        ]
        plays = [play for group in groups for play in group]
        try:
            self._ask(plays, self._reset, self._begin)
            while live := [play for play in plays if not play.is_over]:
                traces = sampler.sample([self._request(play) for play in live])
                for play, trace in zip(live, traces, strict=True):
                    self._take_turn(play, trace)
                self._ask([play for play in live if not play.is_over], self._step, self._observe)
            # The episodes are complete by now, and a fault in cleaning up should not cost a score.
            closings = [(play.worker, play.close) for play in plays if not play.is_stuck]
            call_on_workers(closings, self._deadline, _MAX_CONCURRENT_CALLS)
        except BaseException:
            wait([play.worker.submit(play.close) for play in plays], _SECONDS_TO_CLOSE_ON_A_STOP)
            raise
        finally:
            for play in plays:
                # One that is stuck is closed if its call ever returns.
                play.worker.submit(play.close)
                play.worker.finish()
        return [[play.episode() for play in group] for group in groups]

    def _ask(
        self,
        plays: Sequence["_EpisodeState"],
        call: Callable[["_EpisodeState"], Any],
        take_reply: Callable[["_EpisodeState", Any], None],
    ) -> None:
        """Replies are taken in on this thread, so that one which comes too late changes nothing."""
        calls = [(play.worker, partial(call, play)) for play in plays]
        replies = call_on_workers(calls, self._deadline, _MAX_CONCURRENT_CALLS)
        for play, reply in zip(plays, replies, strict=True):
            if (error := reply.exception()) is not None:
                play.fail(error)
                continue
            try:
                take_reply(play, reply.result())
            except Exception as fault:
                play.fail(fault)

    def _reset(self, play: "_EpisodeState") -> Any:
        play.environment = self._make_environment()
        return result_of(play.environment.reset(dict(play.task.row.columns), play.group_seed))

    def _begin(self, play: "_EpisodeState", opening: str | None) -> None:
        if opening is not None:
            play.begin(self._renderer.with_addition(play.task, opening))
        play.history = self._renderer.conversation(play.task.messages, play.task.row.columns)

    def _request(self, play: "_EpisodeState") -> Request:
        room = min(play.tokens_left, self._context_length - len(play.prompt.token_ids))
        params = play.params.model_copy(update={"max_new_tokens": int(room)})
        seed = derive_seed(play.seed, play.num_turns) if play.num_turns else play.seed
        return Request(play.prompt.token_ids, params, seed)

    def _take_turn(self, play: "_EpisodeState", sampled: Trace) -> None:
        play.text = answer_text(self._renderer.tokenizer, sampled, play.params)
        play.add_turn(sampled)
        play.is_over = sampled.finish_reason == "length"
        text, calls = self._renderer.chat.read_calls(*play.completion)
        with_calls = {"tool_calls": calls} if calls else {}
        play.messages.append({"role": "assistant", "content": text, **with_calls})

    def _step(self, play: "_EpisodeState") -> Any:
        return result_of(play.environment.step(self._renderer.chat.parse(*play.completion)))

    def _observe(self, play: "_EpisodeState", step: object) -> None:
        if not isinstance(step, Step):
            raise TypeError(f"step must return a thinkrl.environments.Step, not {step!r:.60}")
        if step.reward is not None:
            if not abs(float(step.reward)) <= MAX_REWARD:
                raise ValueError(f"a step's reward must be finite in float32, not {step.reward}")
            play.rewards.append(float(step.reward))
        if step.observation is None:
            play.is_over = True
            return
        seen = step.observation
        messages = [{"role": "user", "content": seen}] if isinstance(seen, str) else seen
        history, prompt = self._next_prompt(play, [_encodable(message) for message in messages])
        fits = len(prompt.token_ids) < self._context_length
        if fits and play.tokens_left and play.num_turns < self._max_turns:
            if not end_of_reasoning(play.text):
                # Only its own prompt says that such a turn is reasoning which was never closed.
                turn = play.messages.pop()
                play.messages.append({**turn, "content": play.prompt.opening + turn["content"]})
            play.history, play.prompt = history, prompt
            play.messages += messages
        else:
            play.traces[-1], play.is_over = replace(play.traces[-1], finish_reason="length"), True
            play.out_of_turns = play.num_turns == self._max_turns

    def _next_prompt(
        self, play: "_EpisodeState", seen: list[Message]
    ) -> tuple[Conversation, Prompt]:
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


class _EpisodeState:
    """An episode that is being played.

    Attributes:
        history: What the chat template is given.
        prompt: Its rendering.
        text: What the model has written after that.
        worker: The one thread that builds, steps and closes its environment.
    """

    environment: Environment
    history: Conversation

    def __init__(self, task: Task, seed: int, group_seed: int, params: SamplingParams) -> None:
        self.seed, self.group_seed, self.params = seed, group_seed, params
        self.tokens_left, self.num_turns, self.is_over = params.max_new_tokens, 0, False
        self.rewards: list[float] = []
        self.failure: str | None = None
        self.is_stuck = self.is_closed = self.out_of_turns = False
        self.worker = Worker("thinkrl-environment")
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

    def fail(self, error: BaseException) -> None:
        self.failure, self.is_over = describe_exception(error), True
        self.is_stuck = isinstance(error, DeadlineError)

    def close(self) -> None:
        if hasattr(self, "environment") and not self.is_closed:
            self.is_closed = True
            result_of(self.environment.close())  # type: ignore[func-returns-value]

    def episode(self) -> Episode:
        silence = [] if self.num_turns else [{"role": "assistant", "content": ""}]
        world = getattr(self, "environment", None)
        return Episode(
            self.task,
            (*self.messages, *silence),
            tuple(self.traces),
            opening=self.prompt.opening if self.num_turns else "",
            failures={} if self.failure is None else {"environment": self.failure},
            environment_reward=math.fsum(self.rewards),
            was_rewarded=bool(self.rewards),
            out_of_turns=self.out_of_turns,
            tool_errors=world.tool_errors if isinstance(world, ToolEnvironment) else {},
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
