"""How a job's ranks are arranged, and torch's device meshes over them."""

import math
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from thinkrl.utils.errors import InputError


@dataclass(frozen=True)
class Layout:
    """The size of each axis. Data parallelism takes the ranks that these leave.

    From the outside in, the axes are replicas, data, context and tensor. So the ranks that exchange
    the most are neighbours, on one node.

    Attributes:
        tensor: Ranks that divide each layer's matrices, and compute the same tokens.
        expert: Ranks that divide each layer's experts. They are some of those of the other axes.
        context: Ranks that divide the tokens of a pass.
        replicas: Copies of the sharded model.
    """

    tensor: int = 1
    expert: int = 1
    context: int = 1
    replicas: int = 1

    @property
    def ranks_per_pass(self) -> int:
        """How many neighbouring ranks work on the same rows."""
        return self.tensor * self.context

    @property
    def least_ranks(self) -> int:
        """The number of ranks must be a multiple of this."""
        return self.replicas * math.lcm(self.ranks_per_pass, self.expert)

    def check(self, num_ranks: int) -> None:
        """Raise an `InputError` unless that many ranks can be arranged in this way."""
        if num_ranks % self.least_ranks:
            raise InputError(
                f"The layout ({self}) needs a multiple of {self.least_ranks} processes, but the "
                f"job has {num_ranks}. Start that many with torchrun, or change the sizes in train."
            )

    def __str__(self) -> str:
        keys = ("tensor_parallel", "expert_parallel", "context_parallel", "replicas")
        sizes = zip(keys, (self.tensor, self.expert, self.context, self.replicas), strict=True)
        return ", ".join(f"{key}={size}" for key, size in sizes if size > 1)


@dataclass(frozen=True)
class Meshes:
    """Views of the same ranks.

    Attributes:
        layout: Their sizes.
        world: One axis, over which models are sharded as they load.
        dense: `replica`, `shard` and `tensor`. FSDP's `shard` spans the data and context axes.
        experts: `replica`, `shard` and `expert`, for the weights of routed experts.
        context: The ranks that divide this one's tokens.
    """

    layout: Layout
    world: DeviceMesh
    dense: DeviceMesh
    experts: DeviceMesh
    context: DeviceMesh


@cache
def make_meshes(layout: Layout, device_type: str, timeout_seconds: float) -> Meshes:
    """Return the meshes of the job that this process has joined. All ranks must call it."""
    count = dist.get_world_size()

    def mesh(**sizes: int) -> DeviceMesh:
        rest = count // -math.prod(sizes.values())
        shape = tuple(rest if size < 0 else size for size in sizes.values())
        made = init_device_mesh(device_type, shape, mesh_dim_names=tuple(sizes))
        # A mesh's groups would have torch's own timeout, and not the job's.
        for group in made.get_all_groups():
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout_seconds), group)
        return made

    dense = mesh(replica=layout.replicas, shard=-1, tensor=layout.tensor)
    experts = mesh(replica=layout.replicas, shard=-1, expert=layout.expert)
    context = mesh(data=-1, context=layout.context, tensor=layout.tensor)["context"]
    return Meshes(layout, mesh(world=-1), dense, experts, context)
