"""The rollout in which a user's own agent drives each episode."""

import queue
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Episode, Task, Trace
from thinkrl.rollouts.agents.config import AgentConfig
from thinkrl.rollouts.agents.endpoint import Call, Endpoint
from thinkrl.rollouts.agents.protocol import ApiError
from thinkrl.rollouts.agents.recording import Recording
from thinkrl.rollouts.agents.running import Access, make_agent, reward_of
from thinkrl.rollouts.agents.turns import OUT_OF_ROOM, Turn, refuse
from thinkrl.rollouts.base import Groups, Rollout, Seeds, turn_seed
from thinkrl.sampling.queues import RequestQueue, open_queue
from thinkrl.sampling.sampler import Sampler, SamplingParams
from thinkrl.utils.deadlines import DeadlineError
from thinkrl.utils.secrets import HIDDEN

MODEL_NAME = "policy"
_POLL_SECONDS = 0.05
# Calls that join together share their prefill, so they wait this long for agents that are at work.
_SECONDS_TO_GATHER = 0.25
_TIMED_OUT = "Its client gave up on a call before the reply. Raise the client's timeout"


class AgentRollout(Rollout):
    """Runs an agent for each episode, and records the calls that it makes to a local endpoint.

    `max_new_tokens` and `max_turns` are the model's budget for the whole episode, after which calls
    are refused. The temperature and truncation are the run's, whatever the agent asks for.
    """

    def __init__(self, renderer: PromptRenderer, agent: AgentConfig, max_turns: int) -> None:
        super().__init__(renderer)
        self.agent, self.config, self.max_turns = make_agent(agent), agent, max_turns

    def check(self, task: Task) -> None:
        self.agent.check(task.row.columns)

    def __call__(
        self, tasks: Sequence[Task], sampler: Sampler, params: SamplingParams, seeds: Seeds
    ) -> Groups:
        for task in tasks:
            self.check(task)
        groups = [
            [_EpisodeState(self, task, seed, own[0], params) for seed in own]
            for task, own in zip(tasks, seeds, strict=True)
        ]
        states = [state for group in groups for state in group]
        with ExitStack() as cleanup:
            endpoint = Endpoint(MODEL_NAME, on_refusal=_EpisodeState.note_refusal)
            cleanup.callback(endpoint.close)
            requests = cleanup.enter_context(open_queue(sampler))
            for state in states:
                cleanup.push(state.stop)
            self._run(deque(states), endpoint, requests)
        return [[state.episode() for state in group] for group in groups]

    def _run(
        self, unstarted: deque["_EpisodeState"], endpoint: Endpoint, requests: RequestQueue
    ) -> None:
        running: list[_EpisodeState] = []
        gathering_since: float | None = None
        while unstarted or running:
            while unstarted and len(running) < self.config.limit:
                running.append(unstarted.popleft())
                running[-1].start(endpoint)
            is_gathered = all(state.is_waiting for state in running)
            if gathering_since and (
                is_gathered or time.monotonic() > gathering_since + _SECONDS_TO_GATHER
            ):
                gathering_since = None
                for state in running:
                    state.submit_calls(requests, endpoint)
            for call in _take_calls(endpoint, 0 if requests.step() else _POLL_SECONDS):
                call.owner.take(call)
                gathering_since = gathering_since or time.monotonic()
            running = [state for state in running if state.goes_on()]


def _take_calls(endpoint: Endpoint, timeout: float) -> list[Call]:
    events = []
    with suppress(queue.Empty):
        events.append(endpoint.events.get(timeout=timeout))
        while True:
            events.append(endpoint.events.get_nowait())
    return [event for event in events if event is not None]


class _EpisodeState:
    """An episode that is under way.

    Attributes:
        stop: Ends the agent, and revokes its key.
    """

    def __init__(
        self, rollout: AgentRollout, task: Task, seed: int, group_seed: int, params: SamplingParams
    ) -> None:
        self._rollout, self._task, self._params = rollout, task, params
        self._seed, self._group_seed = seed, group_seed
        self._calls: list[Call] = []
        self.stop = ExitStack()
        self._sampling: list[Turn] = []
        self._answered: list[Turn] = []
        # For each turn, how many had been answered when it came. That orders parallel calls alike.
        self._places: dict[Turn, int] = {}
        self._repeats: Counter[int] = Counter()
        self._own_seconds, self._has_ended = 0.0, False
        self._refusal: ApiError | None = None
        self._is_out_of_turns = self._has_left_a_call = False
        self._failure: str | None = None
        self._last_error: str | None = None
        self._reward: float | None = None

    @property
    def is_waiting(self) -> bool:
        """Whether the agent waits for the model."""
        return any(
            not call.reply.done() for call in (*self._calls, *(t.call for t in self._sampling))
        )

    def start(self, endpoint: Endpoint) -> None:
        self._key = endpoint.issue_key(self)
        access = Access(endpoint.url, self._key, endpoint.model)
        self._outcome = self._rollout.agent.start(self._task.row.columns, access, self.stop)
        self.stop.callback(endpoint.revoke_key, self._key)
        self._outcome.add_done_callback(lambda _: endpoint.events.put(None))
        self._clock = time.monotonic()

    def take(self, call: Call) -> None:
        self._calls.append(call)
        if self._has_ended:
            self._refuse_the_rest()

    def note_refusal(self, error: ApiError) -> None:
        self._refusal = error

    def submit_calls(self, requests: RequestQueue, endpoint: Endpoint) -> None:
        self._drop_abandoned_calls()
        calls, self._calls = self._calls, []
        for call in calls:
            try:
                params = self._params.model_copy(update={"max_new_tokens": self._tokens_left()})
                turn = Turn(call, self._rollout.renderer)
            except ApiError as error:
                self._refusal = error
                refuse(call, error)
                continue
            self._refusal, self._places[turn] = None, len(self._answered)
            seeds = [self._next_seed(turn) for _ in range(call.request.n)]
            turn.submit(requests, params, seeds, self._group_seed)
            for future in turn.futures:
                future.add_done_callback(lambda _: endpoint.events.put(None))
            self._sampling.append(turn)

    def goes_on(self) -> bool:
        """Answer what has been sampled, and end the episode if the agent is done or late."""
        now, was_waiting = time.monotonic(), self.is_waiting
        self._own_seconds += 0 if was_waiting else now - self._clock
        self._clock = now
        self._drop_abandoned_calls()
        for turn in [t for t in self._sampling if all(future.done() for future in t.futures)]:
            self._sampling.remove(turn)
            turn.answer()
            self._answered.append(turn)
        if self._outcome.done():
            self._take_outcome()
        elif self._own_seconds > (deadline := self._rollout.config.deadline):
            self._failure = str(DeadlineError.after(deadline))
            self._failure += f". {_TIMED_OUT}" if self._has_left_a_call else ""
        else:
            return True
        self.stop.close()
        self._answered = [turn for turn in self._answered if turn.call.has_arrived]
        self._has_ended = True
        self._refuse_the_rest()
        return False

    def episode(self) -> Episode:
        recording, task = Recording(), self._task
        turns = sorted(self._answered, key=lambda t: (self._places[t], t.prompt.token_ids))
        for turn in turns:
            recording.add(turn)
        traces, messages, failure = recording.traces, recording.messages, self._failure
        if turns:
            prompt_ids, opening = turns[0].prompt
            task = replace(
                task, messages=tuple(turns[0].messages), prompt_ids=prompt_ids, opening=opening
            )
        else:
            length = len(task.prompt_ids)
            traces = [Trace(task.prompt_ids, (False,) * length, (0.0,) * length)]
            messages = [*task.messages, {"role": "assistant", "content": ""}]
            cause = (
                _TIMED_OUT if self._has_left_a_call else "it returned without a call to base_url"
            )
            failure = failure or str(self._refusal or cause)
        if self._is_cut_off:
            traces[-1] = replace(traces[-1], finish_reason="length")
        error = self._last_error and self._last_error.replace(self._key, HIDDEN)
        notes = {"forks": recording.forks, "agent_error": error}
        return Episode(
            task,
            tuple(messages),
            tuple(traces),
            opening=turns[-1].prompt.opening if turns else "",
            failures={"agent": failure.replace(self._key, HIDDEN)} if failure else {},
            notes={key: note for key, note in notes.items() if note},
            environment_reward=0.0 if self._reward is None and self._is_cut_off else self._reward,
            was_rewarded=self._reward is not None,
            out_of_turns=self._is_cut_off and self._is_out_of_turns,
        )

    @property
    def _is_cut_off(self) -> bool:
        """Whether the agent's last call was refused for a limit."""
        return self._refusal is not None and self._refusal.code == OUT_OF_ROOM

    def _drop_abandoned_calls(self) -> None:
        """Their time counts as the agent's own, or one that retries for ever would never end."""
        for call in [call for call in self._calls if call.reply.cancelled()]:
            self._calls.remove(call)
            self._charge_for(call)
        for turn in [turn for turn in self._sampling if turn.call.reply.cancelled()]:
            self._sampling.remove(turn)
            self._charge_for(turn.call)
            for future in turn.futures:
                future.cancel()

    def _charge_for(self, call: Call) -> None:
        self._own_seconds += time.monotonic() - call.came_at
        self._has_left_a_call = True

    def _refuse_the_rest(self) -> None:
        for call in (*self._calls, *(turn.call for turn in self._sampling)):
            refuse(call, ApiError("The episode has ended.", 401, code="invalid_api_key"))

    def _tokens_left(self) -> int:
        """A reply that did not arrive is not counted, so that its retry is not short of tokens."""
        counted = [t for t in (*self._answered, *self._sampling) if not t.call.reply.cancelled()]
        spent = (max((c.num_completion_tokens for c in t.traces), default=0) for t in counted)
        left = self._params.max_new_tokens - sum(spent)
        self._is_out_of_turns = len(counted) >= self._rollout.max_turns
        if self._is_out_of_turns or left < 1:
            key = "max_turns" if self._is_out_of_turns else "max_new_tokens"
            raise ApiError(f"The episode has used up rollout.{key}.", code=OUT_OF_ROOM)
        return left

    def _next_seed(self, turn: Turn) -> int:
        first = turn_seed(self._seed, turn.prompt.token_ids)
        self._repeats[first] += 1
        return turn_seed(self._seed, turn.prompt.token_ids, self._repeats[first] - 1)

    def _take_outcome(self) -> None:
        try:
            self._reward = reward_of(self._outcome.result())
        except BaseException as error:
            # An agent that fails on the refusal of a call has run out, as any episode may.
            if self._is_cut_off:
                self._last_error = self._rollout.agent.describe(error)
            else:
                self._failure = self._rollout.agent.describe(error)
