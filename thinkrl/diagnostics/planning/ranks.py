"""The first process of a job, with the others left to the imagination."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup, HashStore

from thinkrl.diagnostics.simulation.storages import NAME
from thinkrl.engine.ranks import ALONE, Ranks

Result = TypeVar("Result")


class _IdenticalRanks(Ranks):
    def all_gather(self, work: Callable[[], Result], phase: str) -> list[Result]:
        return [work()] * self.count


@cache
def simulated_ranks(count: int) -> Ranks:
    """Return ranks whose collectives allocate as real ones do, and send nothing."""
    if count <= 1:
        return ALONE

    def make_group(common: Any, options: Any) -> Any:
        create: Callable[..., Any] = FakeProcessGroup._create_internal
        return create(common.group_rank, common.group_size, options)

    dist.Backend.register_backend(NAME, make_group, extended_api=True, devices=["cpu", NAME])
    dist.init_process_group(NAME, rank=0, world_size=count, store=HashStore())
    return _IdenticalRanks(0, count)
