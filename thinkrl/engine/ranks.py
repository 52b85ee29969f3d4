"""The processes of one job, and their collectives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from thinkrl.utils.errors import ThinkRLError, describe_exception, first_line
from thinkrl.utils.stopping import exit_as_error, unless_stopped

Item = TypeVar("Item")
Result = TypeVar("Result")

_SHARED_MARK = "is_on_all_ranks"
# The default of torch's own DDP.
_BUCKET_BYTES = 25 * 2**20


@dataclass(frozen=True)
class Ranks:
    """This process's place in its job. The default is a job of one process.

    Every rank must make the same calls in the same order, from its main thread. Work that fails on
    one rank raises on all of them, so that none is left waiting and all can still save together.
    A signal that stops one rank's work is such a failure.

    Attributes:
        index: This process's rank.
        count: The number of processes.
        messages: A weak reference to the group that carries Python objects, on the CPU.
        background_messages: A second such group, for one other thread.
    """

    index: int = 0
    count: int = 1
    messages: Any = None
    background_messages: Any = None

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that writes logs and talks to servers."""
        return self.index == 0

    @property
    def in_background(self) -> "Ranks":
        """The same ranks, for a thread whose calls must not pair up with the main thread's."""
        return Ranks(self.index, self.count, self.background_messages)

    def all_gather(self, work: Callable[[], Result], phase: str) -> list[Result]:
        """Run `work` on every rank, and give every rank all the results, in rank order.

        Args:
            work: It must not wait for other ranks itself.
            phase: What it does, such as "sampling", for the message if a rank is lost.
        """
        if self.count == 1:
            return [unless_stopped(work)]
        result, shared_error = None, None
        own_error: Exception | None = None
        try:
            with exit_as_error():
                result = unless_stopped(work)
        except ThinkRLError as error:
            own_error = shared_error = error
        except Exception as error:
            own_error = error
            reason = describe_exception(error)
            shared_error = RankError(f"Rank {self.index} failed while {phase}: {reason}")
        outcomes: list[Any] = [None] * self.count
        with _waiting(phase):
            dist.all_gather_object(outcomes, (result, shared_error), group=self.messages())
        # All ranks follow the same failure, so that they all take the same way out.
        for index, (_, first_error) in enumerate(outcomes):
            if first_error is not None:
                raised = own_error if own_error and index == self.index else first_error
                setattr(raised, _SHARED_MARK, True)
                raise raised
        return [value for value, _ in outcomes]

    def have_all_failed(self, error: BaseException) -> bool:
        """Return whether every rank is known to raise this error, or its cause, at the same place.

        :meta private:
        """
        if self.count == 1 or hasattr(error, _SHARED_MARK):
            return True
        return error.__cause__ is not None and self.have_all_failed(error.__cause__)

    def on_main(self, work: Callable[[], Result], phase: str) -> Result:
        """Run `work` on the main rank alone, and give every rank its result."""
        results: list[Any] = [None]

        def keep() -> None:
            results[0] = work() if self.is_main else None

        self.all_gather(keep, phase)
        if self.messages is not None:
            # A gather would pad the other ranks' messages to the length of this one.
            with _waiting(phase):
                dist.broadcast_object_list(results, 0, group=self.messages())
        main: Result = results[0]
        return main

    def check_signals(self) -> None:
        """In a `stoppable` block, stop all the ranks if any has been signalled."""
        self.all_gather(lambda: None, "checking for signals")

    def spread(
        self, work: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item], phase: str
    ) -> list[Result]:
        """Return `work(items)`, with each rank working on a contiguous slice of the items."""
        start, stop = (len(items) * i // self.count for i in (self.index, self.index + 1))
        shares = self.all_gather(lambda: work(items[start:stop]) if start < stop else [], phase)
        return [result for share in shares for result in share]

    def maximum(self, number: int) -> int:
        """Return the largest of the ranks' numbers. No signal interrupts it, so a pass may ask."""
        value = torch.tensor(number)
        if self.messages is not None:
            with _waiting("making a pass"):
                dist.all_reduce(value, dist.ReduceOp.MAX, group=self.messages())
        return int(value)

    def all_reduce(
        self, tensors: Sequence[Tensor], phase: str, axis: DeviceMesh | None = None
    ) -> None:
        """Replace each tensor, in place, with its sum over the ranks, or over those of `axis`."""
        if (self.count if axis is None else axis.size()) == 1:
            return
        reduce = (
            dist.all_reduce if axis is None else partial(dist.all_reduce, group=axis.get_group())
        )
        with _waiting(phase):
            for bucket in _buckets(tensors):
                if len(bucket) == 1:
                    reduce(bucket[0])
                    continue
                flat = torch.cat([tensor.flatten() for tensor in bucket])
                reduce(flat)
                sums = flat.split([tensor.numel() for tensor in bucket])
                for tensor, total in zip(bucket, sums, strict=True):
                    tensor.copy_(total.view_as(tensor))


ALONE = Ranks()


class RankError(ThinkRLError):
    """Another process of the job has failed, died or fallen silent."""


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Group neighbours of one dtype and device, as each collective has a fixed latency."""
    for _, alike in groupby(tensors, lambda tensor: (tensor.dtype, tensor.device)):
        bucket: list[Tensor] = []
        size = 0
        for tensor in alike:
            if bucket and size + tensor.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.nbytes
        yield bucket


@contextmanager
def _waiting(phase: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankError(
            f"Another rank died or fell silent while {phase} ({first_line(error)}). Its log has "
            "the cause. If it was only slow, raise train.rank_timeout."
        ) from error
