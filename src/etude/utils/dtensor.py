"""Tensors that may be split over processes as DTensors. Any other is its own only piece.

DTensor takes a second to import, so it is known here by its attributes.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Box = tuple[slice, ...]


def is_split(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def is_cut_along(axis_name: str, tensor: Any) -> bool:
    cuts = _cuts(tensor.placements) if is_split(tensor) else ()
    return any(tensor.device_mesh.mesh_dim_names[axis] == axis_name for axis, _ in cuts)


def piece(tensor: Any) -> Tensor:
    """What this process holds. Gradients flow through it."""
    return tensor.to_local() if is_split(tensor) else tensor


def pieces(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [piece(tensor) for tensor in tensors]


def box_of(tensor: Any) -> Box:
    """Where this process's piece lies in the whole."""
    if is_split(tensor):
        return box_under(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(0, size) for size in tensor.shape)


def box_under(shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> Box:
    """The mesh's last axis cuts first: sharding divides what tensor parallelism left to a process."""
    spans = [range(size) for size in shape]
    for axis, dim in reversed(_cuts(placements)):
        length, index = -(-len(spans[dim]) // mesh.size(axis)), mesh.get_local_rank(axis)
        spans[dim] = spans[dim][index * length : (index + 1) * length]
    return tuple(slice(span.start, span.stop) for span in spans)


def piece_count(tensor: Any) -> int:
    """How many different pieces there are. Each is held by as many processes as any other."""
    if not is_split(tensor):
        return 1
    return math.prod(tensor.device_mesh.size(axis) for axis, _ in _cuts(tensor.placements))


def whole_norms(values: Sequence[Tensor], like: Sequence[Tensor]) -> Sequence[Tensor]:
    """The norms of the tensors that `values` are pieces of. Every process must call this."""
    norms = [value.norm() for value in values]
    if not any(map(is_split, like)):
        return norms
    shares = [piece_count(tensor) / dist.get_world_size() for tensor in like]
    squares = torch.stack(torch._foreach_mul(torch._foreach_pow(norms, 2), shares))
    dist.all_reduce(squares)
    return squares.sqrt().unbind()


def whole_matrices(stack: Tensor, like: Any) -> Tensor:
    """Complete the last two dimensions of `stack`, which holds pieces of tensors split as `like` is."""
    if not is_split(like):
        return stack
    rows, columns = box_of(like)[-2:]
    whole = stack.new_zeros(*stack.shape[:-2], *like.shape[-2:])
    whole[..., rows, columns] = stack
    for axis, dim in _cuts(like.placements):
        if dim >= like.ndim - 2 and like.device_mesh.size(axis) > 1:
            dist.all_reduce(whole, group=like.device_mesh.get_group(axis))  # pieces may be of any sizes
    return whole


def _cuts(placements: Sequence[Any]) -> list[tuple[int, int]]:
    """Each axis of the mesh that cuts the tensor, and the dimension that it cuts."""
    return [(axis, placement.dim) for axis, placement in enumerate(placements) if hasattr(placement, "dim")]
