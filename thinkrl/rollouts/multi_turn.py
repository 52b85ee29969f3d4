"""The rollout in which the model and an environment take turns."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from thinkrl.data.chat.format import Prompt
from thinkrl.data.chat.json_calls import UNREADABLE
from thinkrl.data.chat.messages import Conversation, Tool, normal_messages
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Episode, Message, Task, Trace
from thinkrl.environments.base import Environment, EnvironmentConfig, Step
from thinkrl.environments.tools import ToolEnvironment
from thinkrl.rollouts.base import Groups, Rollout, Seeds, completion_text, turn_seed
from thinkrl.sampling.queues import RequestQueue, open_queue
from thinkrl.sampling.sampler import Request, Sampler, SamplingParams
from thinkrl.utils.awaiting import result_of
from thinkrl.utils.deadlines import DeadlineError, WorkerCalls, call_on_workers
from thinkrl.utils.errors import InputError, describe_exception
from thinkrl.utils.limits import MAX_REWARD
from thinkrl.utils.reasoning import end_of_reasoning
from thinkrl.utils.workers import Worker

_MAX_CONCURRENT_CALLS = 32
# Waiting sooner would leave tools less time to overlap. Later, a long turn would hold up the rest.
_STEPPING_PER_SAMPLING = 3
_SECONDS_TO_CLOSE_ON_A_STOP = 2.0


class MultiTurnRollout(Rollout):
    """Runs episodes in which each of the model's turns follows the prompt that a server would give.

    Sampled tokens stay as they are. A turn extends the sequence so far if that is its prompt's
    start, and otherwise begins another trace, as where a template drops earlier reasoning.
    `max_new_tokens` is the model's budget for the whole episode. An episode that runs out of
    tokens, turns or context is truncated.

    An episode's environment is stepped as soon as its turn ends, while others decode. Which rows
    share a pass affects rounding. So if `deterministic`, the next turns join at points that depend
    only on the tokens, where all steps under way are waited for. Otherwise each joins when ready.
    """

    def __init__(
        self,
        renderer: PromptRenderer,
        environment: EnvironmentConfig,
        max_turns: int,
        *,
        deterministic: bool = True,
    ) -> None:
        super().__init__(renderer)
        self._deterministic = deterministic
        self.make_environment = partial(environment.resolve(), **environment.model_extra or {})
        self.max_turns, self._deadline = max_turns, environment.deadline

    def __call__(
        self, tasks: Sequence[Task], sampler: Sampler, params: SamplingParams, seeds: Seeds
    ) -> Groups:
        groups = [
            [_EpisodeState(self, task, seed, own[0], params) for seed in own]
            for task, own in zip(tasks, seeds, strict=True)
        ]
        states = [state for group in groups for state in group]
        try:
            calls = WorkerCalls(self._deadline, _MAX_CONCURRENT_CALLS)
            with closing(calls), open_queue(sampler) as queue:
                self._take_turns(states, queue, calls)
            # The episodes are complete by now, and a fault in cleaning up should not cost a score.
            closings = [(state.worker, state.close) for state in states if not state.is_stuck]
            call_on_workers(closings, self._deadline, _MAX_CONCURRENT_CALLS)
        except BaseException:
            wait([s.worker.submit(s.close) for s in states], _SECONDS_TO_CLOSE_ON_A_STOP)
            raise
        finally:
            for state in states:
                # One that is stuck is closed if its call ever returns.
                state.worker.submit(state.close)
                state.worker.close()
        return [[state.episode() for state in group] for group in groups]

    def _take_turns(
        self, states: Sequence["_EpisodeState"], queue: RequestQueue, calls: WorkerCalls
    ) -> None:
        """Results are taken in on this thread, so that one which comes too late changes nothing."""
        is_ordered = self._deterministic and queue.is_repeatable
        stepping = {state: calls.submit(state.worker, state.reset) for state in states}
        sampling: dict[_EpisodeState, Future[Trace]] = {}
        while stepping or sampling:
            calls.poll()
            if not is_ordered or len(stepping) >= _STEPPING_PER_SAMPLING * len(sampling):
                if is_ordered:
                    calls.finish()
                for state, outcome in _take_done(stepping):
                    state.take(outcome)
                    if not state.is_over:
                        sampling[state] = queue.submit(state.request())
            if not queue.step():
                calls.wait(sampling.values())
            for state, sampled in _take_done(sampling):
                state.add_turn(sampled.result())
                if not state.is_over:
                    stepping[state] = calls.submit(state.worker, state.step)


def _take_done(
    futures: dict["_EpisodeState", Future[Any]],
) -> list[tuple["_EpisodeState", Future[Any]]]:
    return [(state, futures.pop(state)) for state in list(futures) if futures[state].done()]


class _EpisodeState:
    """An episode that is under way.

    Attributes:
        history: What the chat template is given.
        prompt: Its rendering.
        text: What the model has written after that.
        worker: The one thread that calls `reset`, `step` and `close`.
    """

    environment: Environment
    history: Conversation
    prompt: Prompt
    traces: list[Trace]

    def __init__(
        self,
        rollout: MultiTurnRollout,
        task: Task,
        seed: int,
        group_seed: int,
        params: SamplingParams,
    ) -> None:
        self.rollout, self.renderer = rollout, rollout.renderer
        self.seed, self.group_seed, self.params = seed, group_seed, params
        self.context_length = rollout.context_length or math.inf
        self.tokens_left, self.num_turns, self.text = params.max_new_tokens, 0, ""
        self.rewards: list[float] = []
        self.failures: dict[str, str] = {}
        self.is_over = self.is_stuck = self.is_closed = self.out_of_turns = False
        self.worker = Worker("thinkrl-environment")
        self._set_task(task)

    def reset(self) -> Any:
        self.environment = self.rollout.make_environment()
        return result_of(self.environment.reset(dict(self.task.row.columns), self.group_seed))

    def take(self, outcome: Future[Any]) -> None:
        """Take in what `reset` or `step` returned or raised."""
        if (error := outcome.exception()) is not None:
            self.fail(error)
            return
        try:
            (self.observe if self.num_turns else self.begin)(outcome.result())
        except Exception as fault:
            self.fail(fault)

    def begin(self, opening: str | None) -> None:
        if opening is not None:
            self._set_task(self.renderer.with_addition(self.task, opening))
        self.history = self.renderer.conversation(self.task.messages, self.task.row.columns)

    def request(self) -> Request:
        room = min(self.tokens_left, self.context_length - len(self.prompt.token_ids))
        params = self.params.model_copy(update={"max_new_tokens": int(room)})
        seed = turn_seed(self.seed, self.prompt.token_ids)
        return Request(self.prompt.token_ids, params, seed, group=self.group_seed)

    def add_turn(self, sampled: Trace) -> None:
        so_far = self.traces[-1].token_ids
        extends = self.prompt.token_ids[: len(so_far)] == so_far
        self.traces.append(self.traces.pop().continued_by(sampled) if extends else sampled)
        self.tokens_left -= sampled.num_completion_tokens
        self.num_turns += 1
        self.is_over = sampled.finish_reason == "length"
        self.text = completion_text(self.rollout.tokenizer, sampled, self.params)
        text, calls = self.renderer.chat.read_calls(*self._completion)
        with_calls = {"tool_calls": calls} if calls else {}
        self.messages.append({"role": "assistant", "content": text, **with_calls})

    def step(self) -> Any:
        return result_of(self.environment.step(self.renderer.chat.parse(*self._completion)))

    def observe(self, step: object) -> None:
        if not isinstance(step, Step):
            raise TypeError(f"step must return a thinkrl.environments.Step, not {step!r:.60}")
        if step.reward is not None:
            if not abs(float(step.reward)) <= MAX_REWARD:
                raise ValueError(f"a step's reward must be finite in float32, not {step.reward}")
            self.rewards.append(float(step.reward))
        if (seen := step.observation) is None:
            self.is_over = True
            return
        messages = [{"role": "user", "content": seen}] if isinstance(seen, str) else seen
        history, prompt = self._next_prompt([_encodable(message) for message in messages])
        self.out_of_turns = self.num_turns == self.rollout.max_turns
        is_too_long = len(prompt.token_ids) >= self.context_length
        if self.out_of_turns or is_too_long or not self.tokens_left:
            self.traces[-1], self.is_over = replace(self.traces[-1], finish_reason="length"), True
            return
        if not end_of_reasoning(self.text):
            # Only its own prompt says that such a turn is reasoning which was never closed.
            turn = self.messages.pop()
            self.messages.append({**turn, "content": self.prompt.opening + turn["content"]})
        self.history, self.prompt = history, prompt
        self.messages += messages

    def fail(self, error: BaseException) -> None:
        self.failures["environment"], self.is_over = describe_exception(error), True
        self.is_stuck = isinstance(error, DeadlineError)

    def close(self) -> None:
        if hasattr(self, "environment") and not self.is_closed:
            self.is_closed = True
            result_of(self.environment.close())  # type: ignore[func-returns-value]

    def episode(self) -> Episode:
        empty_turn = [] if self.num_turns else [{"role": "assistant", "content": ""}]
        environment = getattr(self, "environment", None)
        return Episode(
            self.task,
            (*self.messages, *empty_turn),
            tuple(self.traces),
            opening=self.prompt.opening if self.num_turns else "",
            failures=self.failures,
            environment_reward=math.fsum(self.rewards),
            was_rewarded=bool(self.rewards),
            out_of_turns=self.out_of_turns,
            tool_errors=environment.tool_errors if isinstance(environment, ToolEnvironment) else {},
        )

    @property
    def _completion(self) -> tuple[str, str, Sequence[Tool]]:
        """The arguments of `ChatFormat.parse` for the model's last turn."""
        return self.text, self.prompt.opening, self.history.tools

    def _set_task(self, task: Task) -> None:
        self.task, self.messages, length = task, list(task.messages), len(task.prompt_ids)
        self.prompt = Prompt(task.prompt_ids, task.opening)
        self.traces = [Trace(task.prompt_ids, (False,) * length, (0.0,) * length)]

    def _next_prompt(self, seen: list[Message]) -> tuple[Conversation, Prompt]:
        chat, earlier = self.renderer.chat, self.history.messages
        turn = chat.as_history(*self._completion)
        if all(call["function"]["name"] != UNREADABLE for call in turn.get("tool_calls", ())):
            history = self.history.with_messages(*earlier, *normal_messages([turn, *seen]))
            with suppress(InputError):
                return history, chat.prompt(history, start=len(earlier))
        # The template cannot write what the model did, such as two calls in one turn.
        turn = chat.as_history(self.text, self.prompt.opening, ())
        results = "\n".join(str(message["content"]) for message in normal_messages(seen))
        history = self.history.with_messages(*earlier, turn, {"role": "user", "content": results})
        return history, chat.prompt(history, start=len(earlier))


def _encodable(message: Message) -> Message:
    """A program's output may hold a lone surrogate."""
    if not isinstance(content := message.get("content"), str):
        return message
    return {**message, "content": content.encode(errors="replace").decode()}
