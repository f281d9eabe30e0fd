"""Tensors that may be split over processes as DTensors. Any other is its own only piece.

DTensor takes a second to import, so it is known here by its attributes.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Slices = tuple[slice, ...]


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def is_sharded_along(axis_name: str, tensor: Any) -> bool:
    cuts = _cuts(tensor.placements) if is_dtensor(tensor) else ()
    return any(tensor.device_mesh.mesh_dim_names[axis] == axis_name for axis, _ in cuts)


def local_shard(tensor: Any) -> Tensor:
    """What this process holds. Gradients flow through it."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def local_shards(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [local_shard(tensor) for tensor in tensors]


def local_slices(tensor: Any) -> Slices:
    """Where this process's piece lies in the whole."""
    if is_dtensor(tensor):
        return slices_for_placements(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(0, size) for size in tensor.shape)


def slices_for_placements(shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> Slices:
    """The mesh's last axis cuts first: sharding divides what tensor parallelism left to a process."""
    spans = [range(size) for size in shape]
    for axis, dim in reversed(_cuts(placements)):
        length, index = -(-len(spans[dim]) // mesh.size(axis)), mesh.get_local_rank(axis)
        spans[dim] = spans[dim][index * length : (index + 1) * length]
    return tuple(slice(span.start, span.stop) for span in spans)


def count_shards(tensor: Any) -> int:
    """How many different pieces there are. Each is held by as many processes as any other."""
    if not is_dtensor(tensor):
        return 1
    return math.prod(tensor.device_mesh.size(axis) for axis, _ in _cuts(tensor.placements))


def global_norms(values: Sequence[Tensor], like: Sequence[Tensor]) -> Sequence[Tensor]:
    """The norms of the tensors that `values` are pieces of. Every process must call this."""
    norms = [value.norm() for value in values]
    if not any(map(is_dtensor, like)):
        return norms
    shares = [count_shards(tensor) / dist.get_world_size() for tensor in like]
    squares = torch.stack(torch._foreach_mul(torch._foreach_pow(norms, 2), shares))
    dist.all_reduce(squares)
    return squares.sqrt().unbind()


def gather_matrices(stack: Tensor, like: Any) -> Tensor:
    """Complete the last two dimensions of `stack`, which holds pieces of tensors split as `like` is."""
    if not is_dtensor(like):
        return stack
    rows, columns = local_slices(like)[-2:]
    whole = stack.new_zeros(*stack.shape[:-2], *like.shape[-2:])
    whole[..., rows, columns] = stack
    for axis, dim in _cuts(like.placements):
        if dim >= like.ndim - 2 and like.device_mesh.size(axis) > 1:
            dist.all_reduce(whole, group=like.device_mesh.get_group(axis))  # pieces may be of any sizes
    return whole


def _cuts(placements: Sequence[Any]) -> list[tuple[int, int]]:
    """Each axis of the mesh that cuts the tensor, and the dimension that it cuts."""
    return [(axis, placement.dim) for axis, placement in enumerate(placements) if hasattr(placement, "dim")]
