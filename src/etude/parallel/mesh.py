"""The processes as a grid. Neighbouring ranks, which share a machine, split the tensors."""

import gc
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from etude.config.schema import ParallelConfig
from etude.parallel.world import NO_TIME_LIMIT, World


class Meshes(NamedTuple):
    """Over the same processes. Experts are split between those that other weights are copied to."""

    dense: DeviceMesh  # replicate, shard, tensor
    sparse: DeviceMesh  # replicate, shard, expert, tensor; without expert parallelism, the dense one


def build_meshes(world: World, parallel: ParallelConfig) -> Meshes:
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
    _clear_sharding_prop_cache()
    gc.collect()
