"""The queue of the sampler that runs the policy itself."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack

from thinkrl.data.records import Trace
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.sampling.decode_linear import decoding_linears
from thinkrl.sampling.plain import decode_plain
from thinkrl.sampling.queues import Inbox
from thinkrl.sampling.sampler import Request
from thinkrl.sampling.shared_prefix import SharedPrefixDecoder
from thinkrl.sampling.token_sampler import SequenceState
from thinkrl.utils.errors import InputError, StoppedError

# Where `decoding_linears` packs the weights, that costs about as much as five passes save.
_LEAST_PASSES = 8


class LocalQueue(Inbox):
    """A `RequestQueue` whose step is a prefill or a few decoding passes, after which others join.

    On the plain path, a step is one whole batch.

    Args:
        policy: The model, which must be `running`.
        version: That of its weights.
        start: Makes a request's sequence, or raises an `InputError`.
        make_decoder: Called when a request first takes the fast path.
        make_batches: Splits sequences for the plain path.
    """

    is_repeatable = True

    def __init__(
        self,
        policy: CausalPolicy,
        version: int,
        start: Callable[[Request], SequenceState],
        make_decoder: Callable[[], SharedPrefixDecoder],
        make_batches: Callable[[Sequence[SequenceState]], Iterable[list[SequenceState]]],
    ) -> None:
        super().__init__()
        self._policy, self._version, self._start = policy, version, start
        self._make_decoder, self._make_batches = make_decoder, make_batches
        self._decoder: SharedPrefixDecoder | None = None
        self._batches: deque[list[SequenceState]] = deque()
        self._futures: dict[SequenceState, Future[Trace]] = {}
        self._linears = ExitStack()
        # Their kernels cannot be compiled.
        self._may_replace_linears, self._is_closed = not policy.compiles, False

    def submit(self, request: Request) -> Future[Trace]:
        future = super().submit(request)
        if self._is_closed:
            future.cancel()
        return future

    def step(self) -> bool:
        self._take_in()
        if not self._futures:
            return False
        if self._batches:
            decode_plain(self._policy, ended := self._batches.popleft())
        else:
            ended = self._decoder.step() if self._decoder else []
        for seq in ended:
            if seq.error:
                self._futures.pop(seq).set_exception(seq.error)
            else:
                self._futures.pop(seq).set_result(seq.to_trace(self._version))
        return True

    def close(self) -> None:
        """Fail what is unfinished, so that no other thread waits for ever."""
        self._is_closed = True
        self._linears.close()
        if self._decoder:
            self._decoder.close()
        self._decoder = None
        for future in (*self._futures.values(), *(future for _, future in self._take())):
            future.set_exception(StoppedError("Sampling ended before this request was finished."))

    def _take_in(self) -> None:
        new = {}
        for request, future in self._take():
            try:
                new[self._start(request)] = future
            except InputError as error:
                future.set_exception(error)
        if not new:
            return
        self._futures |= new
        limits = [(len(s.request.prompt_ids), s.request.params.max_new_tokens) for s in new]
        if not self._policy.is_fast_for(max(map(sum, limits))):
            self._batches += self._make_batches([*new])
            return
        self._decoder = self._decoder or self._make_decoder()
        self._decoder.add([*new])
        if self._may_replace_linears and max(limit for _, limit in limits) >= _LEAST_PASSES:
            self._may_replace_linears = False
            self._linears.enter_context(decoding_linears(self._policy.model))
