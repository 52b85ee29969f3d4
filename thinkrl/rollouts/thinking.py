"""Budget forcing: a limit on a model's reasoning (arXiv 2501.19393)."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerBase

from thinkrl.data.records import Task, Trace
from thinkrl.rollouts.base import Groups, Rollout, Seeds
from thinkrl.sampling.queues import Inbox, RequestQueue, open_queue
from thinkrl.sampling.sampler import Request, Sampler, SamplingParams
from thinkrl.utils.errors import InputError
from thinkrl.utils.reasoning import MARKS, THINK, end_of_reasoning, opened_by, rules_out_reasoning
from thinkrl.utils.seeding import derive_seed
from thinkrl.utils.tokenizer import decode

_TIME_IS_UP, _ASK = "\nI must answer now.\n", "\n\nThe answer is"


@dataclass(frozen=True)
class BudgetedSampler:
    """A `Sampler` that closes a thought after `budget` tokens, and asks for the final answer.

    The inserted tokens are outside the loss mask, and count towards `max_new_tokens`. A model that
    does not mark its reasoning is taken to be thinking until it stops.
    """

    sampler: Sampler
    tokenizer: PreTrainedTokenizerBase
    budget: int

    def sync_weights(self, version: int) -> dict[str, float]:
        return self.sampler.sync_weights(version)

    def sample(self, requests: Sequence[Request]) -> list[Trace]:
        traces = self.sampler.sample([self.thought(request) for request in requests])
        rests = enumerate(map(self.answer, requests, traces))
        seconds = {index: request for index, request in rests if request}
        for index, rest in zip(seconds, self.sampler.sample([*seconds.values()]), strict=True):
            traces[index] = traces[index].continued_by(rest)
        return traces

    @contextmanager
    def serving(self) -> Iterator[RequestQueue]:
        """Yield a queue over that of the sampler within."""
        with open_queue(self.sampler) as queue:
            yield _BudgetedQueue(self, queue)

    def thought(self, request: Request) -> Request:
        """Return the first part of a request."""
        return _limited(request, min(self.budget, request.params.max_new_tokens))

    def answer(self, request: Request, thought: Trace) -> Request | None:
        """Return the second part, if the first was cut off and there is room."""
        if thought.finish_reason != "length":
            return None
        prompt = thought.token_ids + self._interruption(request, thought)
        room = request.params.max_new_tokens - (len(prompt) - len(request.prompt_ids))
        seed = derive_seed(request.seed, "answer")
        later = Request(prompt, request.params, seed, group=request.group)
        return _limited(later, room) if room > 0 else None

    def _interruption(self, request: Request, trace: Trace) -> tuple[int, ...]:
        written = decode(self.tokenizer, trace.completion_ids)
        opening = decode(self.tokenizer, request.prompt_ids[-16:]).rstrip()
        if end_of_reasoning(written) or rules_out_reasoning(opening):
            return ()
        marks = opened_by(opening) or next((m for m in MARKS if m.opening in written), None)
        text = f"{_TIME_IS_UP}{marks.closing}{_ASK}" if marks else _ASK
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))


class _BudgetedQueue(Inbox):
    """Submits each request's answer when its thought has ended."""

    def __init__(self, sampler: BudgetedSampler, inner: RequestQueue) -> None:
        super().__init__()
        self._sampler, self._inner, self.is_repeatable = sampler, inner, inner.is_repeatable

    def step(self) -> bool:
        for request, whole in self._take():
            self._send(self._sampler.thought(request), request, None, whole)
        return self._inner.step()

    def _send(
        self, part: Request, request: Request, thought: Trace | None, whole: Future[Trace]
    ) -> None:
        def go_on(done: Future[Trace]) -> None:
            try:
                trace = done.result()
                if thought is None and (answer := self._sampler.answer(request, trace)):
                    self._send(answer, request, trace, whole)
                else:
                    whole.set_result(thought.continued_by(trace) if thought else trace)
            except Exception as error:
                whole.set_exception(error)

        self._inner.submit(part).add_done_callback(go_on)


class BudgetedRollout(Rollout):
    """Runs another rollout with a `BudgetedSampler`."""

    def __init__(self, inner: Rollout, budget: int, max_new_tokens: int) -> None:
        super().__init__(inner.renderer)
        self._inner, self._budget = inner, budget
        text = f"{_TIME_IS_UP}{THINK.closing}{_ASK}"
        inserted = len(self.tokenizer.encode(text, add_special_tokens=False))
        if max_new_tokens <= budget + inserted:
            raise InputError(
                f"rollout.thinking_budget is {budget}, and closing a thought takes {inserted} "
                f"tokens. Raise rollout.max_new_tokens above {budget + inserted}, to leave room."
            )

    def __call__(
        self, tasks: Sequence[Task], sampler: Sampler, params: SamplingParams, seeds: Seeds
    ) -> Groups:
        budgeted = BudgetedSampler(sampler, self.tokenizer, self._budget)
        return self._inner(tasks, budgeted, params, seeds)


def _limited(request: Request, max_new_tokens: int) -> Request:
    return replace(
        request, params=request.params.model_copy(update={"max_new_tokens": max_new_tokens})
    )
