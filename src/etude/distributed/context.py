"""The processes of a run. Alone, a process gets the same calls and they cost nothing.

The processes as a grid. Neighbouring ranks, which share a machine, split the tensors.
"""

import gc
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from etude.config.schema import ParallelConfig
from etude.distributed.watchdog import Heartbeat

NO_TIME_LIMIT = timedelta(days=20)  # the monitor decides when a wait is too long, and knows whose fault it is


@dataclass(frozen=True)
class DistributedContext:
    """Everything here is exchanged in host memory, so that none of it waits for the device."""

    device: torch.device
    rank: int = 0
    size: int = 1
    group: Any = None
    pulse: Heartbeat = field(default_factory=Heartbeat)
    tensor: int = 1  # how many neighbouring ranks work on the same rows
    meshes: Any = None  # if the weights are split

    @property
    def is_rank_zero(self) -> bool:
        """The first process owns the run folder and the terminal."""
        return self.rank == 0

    @property
    def replicas(self) -> int:
        """How many ways a batch is divided."""
        return self.size // self.tensor

    def arranged(self, parallel: ParallelConfig) -> "DistributedContext":
        """Every process must call this."""
        if not parallel.splits_weights or self.group is None:
            return self

        return replace(self, tensor=parallel.tensor, meshes=build_meshes(self, parallel))

    def for_another_thread(self) -> "DistributedContext":
        """Two threads on one group would mix their messages. Every process must call this."""
        return replace(self, group=dist.new_group(backend="gloo", timeout=NO_TIME_LIMIT), pulse=Heartbeat())

    def rows(self, batch_size: int) -> range:
        """This process's rows of the global batch."""
        first, last = (-(-(self.rank // self.tensor + end) * batch_size // self.replicas) for end in (0, 1))
        return range(first, last)

    def count_once(self, values: Tensor) -> Tensor:
        """For a sum over rows. Of the processes that have the same ones, the first speaks for all."""
        return torch.zeros_like(values) if self.rank % self.tensor else values

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            self.pulse.tick()
            dist.all_reduce(values, group=self.group)
        return values

    def all_reduce_numbers(self, values: Sequence[float]) -> list[float]:
        return self.sum(torch.tensor(values, dtype=torch.float64)).tolist()

    def wait(self) -> None:
        self.sum(torch.zeros(1))

    def part(self) -> None:
        """All are ending, by agreement: from here on none misses another."""
        if not self.pulse.exiting:
            self.pulse.exiting = True
            self.wait()

    def broadcast(self, value: Any) -> Any:
        """The leader's value, sent as JSON, however long the leader takes to get here."""
        if self.size == 1:
            return value
        payload = _encoded(value)
        size = torch.tensor([len(payload)])
        dist.broadcast(size, 0, group=self.group)
        payload = payload if self.is_rank_zero else torch.empty(int(size), dtype=torch.uint8)
        dist.broadcast(payload, 0, group=self.group)
        return json.loads(payload.numpy().tobytes())

    def all_gather(self, value: Any) -> list[Any]:
        """Every process's value, by rank."""
        payload = _encoded(value)
        sizes = self.sum(torch.arange(self.size).eq(self.rank) * len(payload)).tolist()
        parts = torch.zeros(sum(sizes), dtype=torch.uint8)
        parts.split(sizes)[self.rank].copy_(payload)
        return [json.loads(part.numpy().tobytes()) for part in self.sum(parts).split(sizes)]


def _encoded(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


class Meshes(NamedTuple):
    """Over the same processes. Experts are split between those that other weights are copied to."""

    dense: DeviceMesh  # replicate, shard, tensor
    sparse: DeviceMesh  # replicate, shard, expert, tensor; without expert parallelism, the dense one


def build_meshes(world: DistributedContext, parallel: ParallelConfig) -> Meshes:
    def mesh(**inner: int) -> DeviceMesh:
        outer = (1, -1) if parallel.shard else (-1, 1)
        ranks = torch.arange(world.size).view(*outer, *inner.values())
        groups = [
            dist.new_subgroups_by_enumeration(
                ranks.movedim(axis, -1).flatten(0, -2).tolist(), timeout=NO_TIME_LIMIT
            )[0]
            for axis in range(ranks.ndim)
        ]
        return DeviceMesh.from_group(
            groups, world.device.type, ranks, mesh_dim_names=("replicate", "shard", *inner)
        )

    _release_earlier_meshes()
    dense = mesh(tensor=parallel.tensor)
    return Meshes(
        dense, mesh(expert=parallel.expert, tensor=parallel.tensor) if parallel.expert > 1 else dense
    )


def _release_earlier_meshes() -> None:
    """PyTorch's cache would keep those of every run of this process, with their threads and sockets."""
    # Imported late: it takes over a second, and only a run with a mesh needs it.
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    _clear_sharding_prop_cache()
    gc.collect()
