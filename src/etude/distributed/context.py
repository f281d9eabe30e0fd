"""A rank's place among the others: its device, its collectives and its device meshes.

With one rank the same calls work, and cost nothing.
"""

import gc
import json
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from etude.config.schema import ParallelConfig
from etude.distributed.environment import count_local_ranks
from etude.distributed.layouts import Degrees
from etude.distributed.watchdog import Heartbeat
from etude.errors import ConfigError

NO_TIME_LIMIT = timedelta(days=20)  # the watchdog decides when a wait is too long, and whose fault it is


class Meshes(NamedTuple):
    """Two grids of the same ranks. Neighbouring ranks, which share a machine, are tensor-parallel.

    Experts are split between ranks that the other weights are copied to. Under hybrid sharding, each replica
    is a run of neighbouring ranks. A context group has no axis: to the weights, it is data-parallel.
    """

    dense: DeviceMesh  # replicate, shard, tensor
    expert: DeviceMesh  # replicate, shard, expert, tensor; without expert parallelism, the dense one


@dataclass(frozen=True)
class DistributedContext:
    """One rank's view of a command. Of its collectives, only `sum_to_host` waits for the device."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    group: Any = None
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    tensor_parallel_size: int = 1  # how many neighbouring ranks work on the same tokens
    context_parallel_size: int = 1  # how many neighbouring groups of those divide the same rows' tokens
    context_group: Any = None  # the ranks that this one divides them with, if any
    meshes: Any = None  # a `Meshes`, if the weights are sharded in any way

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the rank that owns the run folder and the terminal."""
        return self.rank == 0

    @property
    def data_parallel_size(self) -> int:
        """The number of parts that a global batch is divided into."""
        return self.world_size // self._ranks_with_the_same_rows

    @property
    def _ranks_with_the_same_rows(self) -> int:
        return self.tensor_parallel_size * self.context_parallel_size

    @property
    def device_group(self) -> dist.ProcessGroup | None:
        """The group of all ranks for tensors on the device, or None if there is only one rank."""
        return dist.group.WORLD if self.world_size > 1 else None

    @property
    def shards_weights(self) -> bool:
        """Whether FSDP, tensor parallelism or expert parallelism divides the weights."""
        return self.meshes is not None

    def with_meshes(self, parallel: ParallelConfig) -> "DistributedContext":
        """Return the context with the meshes and groups that a layout needs. Every rank must call this."""
        if self.group is None:
            return self
        grid = torch.arange(self.world_size).view(-1, parallel.context, parallel.tensor)
        return replace(
            self,
            tensor_parallel_size=parallel.tensor,
            context_parallel_size=parallel.context,
            meshes=_build_meshes(self, parallel) if parallel.splits_weights else None,
            context_group=_group_along(grid, axis=1) if parallel.context > 1 else None,
        )

    def for_another_thread(self) -> "DistributedContext":
        """Return a context with a new group, as two threads would mix messages. Every rank must call this."""
        group = dist.new_group(backend="gloo", timeout=NO_TIME_LIMIT)
        return replace(self, group=group, heartbeat=Heartbeat())

    def local_rows(self, batch_size: int) -> range:
        """Return this rank's rows of the global batch."""
        index, parts = self.rank // self._ranks_with_the_same_rows, self.data_parallel_size
        return range(math.ceil(index * batch_size / parts), math.ceil((index + 1) * batch_size / parts))

    def zero_on_duplicates(self, values: Tensor) -> Tensor:
        """Return zeros on all but the first of the ranks that have the same rows, for a sum over rows."""
        return torch.zeros_like(values) if self.rank % self._ranks_with_the_same_rows else values

    def all_reduce(self, values: Tensor) -> Tensor:
        """Sum a tensor over the ranks in place, and return it."""
        if self.world_size > 1:
            self.beat()
            dist.all_reduce(values, group=self.group)
        return values

    def sum_to_host(self, values: Tensor) -> Tensor:
        """Sum a tensor over the ranks, and return that on the host. From CUDA, NCCL adds before the wait."""
        if not values.is_cuda or self.world_size == 1:
            return self.all_reduce(values.cpu())
        self.beat()
        dist.all_reduce(values)
        return values.cpu()

    def any_rank(self, flags: Sequence[bool]) -> list[bool]:
        """Return, for each flag, whether any rank has it set."""
        return self.all_reduce(torch.tensor(flags, dtype=torch.float64)).bool().tolist()

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        self.all_reduce(torch.zeros(1))

    def broadcast(self, value: Any) -> Any:
        """Return rank 0's value, sent as JSON, however long rank 0 takes to get here."""
        if self.world_size == 1:
            return value
        payload = _encode(value)
        size = torch.tensor([len(payload)])
        dist.broadcast(size, 0, group=self.group)
        payload = payload if self.is_rank_zero else torch.empty(int(size), dtype=torch.uint8)
        dist.broadcast(payload, 0, group=self.group)
        return json.loads(payload.numpy().tobytes())

    def all_gather(self, value: Any) -> list[Any]:
        """Return every rank's value, sent as JSON, in the order of the ranks."""
        return list(map(json.loads, self.all_gather_bytes(json.dumps(value).encode())))

    def all_gather_bytes(self, payload: bytes) -> list[bytes]:
        """Return every rank's bytes, in the order of the ranks."""
        sizes = self.all_reduce(torch.arange(self.world_size).eq(self.rank) * len(payload)).tolist()
        parts = torch.zeros(sum(sizes), dtype=torch.uint8)
        parts.split(sizes)[self.rank].numpy()[:] = memoryview(payload)
        return [part.numpy().tobytes() for part in self.all_reduce(parts).split(sizes)]

    def beat(self) -> None:
        """Tell the watchdog that this rank has made progress, or raise if another rank has failed."""
        self.heartbeat.beat()

    def watched(self) -> AbstractContextManager[None]:
        """Within the block, a rank that does not `beat` for `parallel.timeout_minutes` counts as hung."""
        return self.heartbeat.watching(True)

    def unwatched(self) -> AbstractContextManager[None]:
        """Within the block, work may take any time."""
        return self.heartbeat.watching(False)

    def agree_to_exit(self) -> None:
        """Wait for the other ranks one last time. After this, a rank that exits has not failed."""
        if not self.heartbeat.exiting:
            self.heartbeat.exiting = True
            self.barrier()


def _encode(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def _group_along(grid: Tensor, axis: int) -> Any:
    """Make a group of each line of ranks along an axis, and return this rank's. Every rank must call this."""
    lines = grid.movedim(axis, -1).flatten(0, -2).tolist()
    return dist.new_subgroups_by_enumeration(lines, timeout=NO_TIME_LIMIT)[0]


def _build_meshes(context: DistributedContext, parallel: ParallelConfig) -> Meshes:
    # Imported late: it takes over a second, and only a run with a mesh needs it.
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    def build(**inner: int) -> DeviceMesh:
        outer = (Degrees.of(parallel, context.world_size).replicas, -1) if parallel.shard else (-1, 1)
        ranks = torch.arange(context.world_size).view(*outer, *inner.values())
        groups = [_group_along(ranks, axis) for axis in range(ranks.ndim)]
        names = ("replicate", "shard", *inner)
        return DeviceMesh.from_group(groups, context.device.type, ranks, mesh_dim_names=names)

    if parallel.replicas == "machines":
        _check_equal_machines(context)
    # PyTorch's cache would keep the meshes of every run of this process, with their threads and sockets.
    _clear_sharding_prop_cache()
    gc.collect()
    dense = build(tensor=parallel.tensor)
    sparse = build(expert=parallel.expert, tensor=parallel.tensor) if parallel.expert > 1 else dense
    return Meshes(dense, sparse)


def _check_equal_machines(context: DistributedContext) -> None:
    """Raise on every rank unless all machines have equally many, or each would build other meshes."""
    counts = sorted(set(context.all_gather(count_local_ranks(context.world_size))))
    if len(counts) > 1:
        context.agree_to_exit()
        raise ConfigError(
            f"parallel.replicas=machines needs equally many ranks on each machine, but they have from "
            f"{counts[0]} to {counts[-1]}. Give a number of replicas, or leave the key out."
        )
