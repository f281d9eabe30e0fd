"""Recording the allocations and FLOPs of a dry run, and which tensors a parallel layout would divide."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from etude.distributed.layouts import fp32_layers
from etude.distributed.model_parallel import Split, find_split_experts, find_split_layers
from etude.distributed.parallelize import repeated_blocks
from etude.model.frozen import find_roundable
from etude.planning.fake_tensors import iter_tensors

_aten = torch.ops.aten
# For each matrix product, the position of its left factor.
_PRODUCTS = {_aten.mm: 0, _aten.bmm: 0, _aten.addmm: 1, _aten.addmm_: 1, _aten.baddbmm: 1, _aten.baddbmm_: 1}
_PRODUCTS[_aten._grouped_mm] = 0
# The positions of the queries and of `is_causal`, and how many products of the scores' size it makes.
_ATTENTIONS = {
    _aten._scaled_dot_product_flash_attention_for_cpu: (0, 4, 2),
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: (1, 7, 5),
}


class DividedBy(IntEnum):
    """The parallelism that divides a tensor between ranks, apart from FSDP."""

    NONE = 0
    TENSOR = 1
    EXPERT = 2  # and tensor parallelism too


@dataclass
class WeightInfo:
    """How the parallel layouts treat a parameter."""

    divided_by: DividedBy = DividedBy.NONE
    split: Split | None = None
    in_block: bool = False  # it is among a block's matrices, which FSDP gathers in the precision of a pass
    is_roundable: bool = False  # it is frozen, and a GPU may hold it in the precision of a pass


def describe_weights(root: nn.Module) -> dict[Tensor, WeightInfo]:
    """Describe each parameter, for all layouts at once.

    A split layer's LoRA matrices count as whole, and so does its bias, but for that of the vocabulary.
    """
    weights: dict[Tensor, WeightInfo] = {parameter: WeightInfo() for parameter in root.parameters()}
    experts = {layer for part in find_split_experts(root).values() for layer in part.modules()}
    for layer, split in find_split_layers(root).items():
        for parameter in layer.parameters(recurse=False) if split == "vocabulary" else [layer.weight]:
            weights[parameter] = WeightInfo(DividedBy.EXPERT if layer in experts else DividedBy.TENSOR, split)
    for block in repeated_blocks(root):
        unrounded = {parameter for layer in fp32_layers(block) for parameter in layer.parameters()}
        for parameter in set(block.parameters()) - unrounded:
            weights[parameter].in_block = True
    for parameter in find_roundable(root):
        weights[parameter].is_roundable = True
    return weights


class Timeline(NamedTuple):
    """Each allocation and release, in order."""

    changes: NDArray[np.int64]  # in bytes
    divided_by: NDArray[np.int64]
    is_gradient: NDArray[np.bool_]
    is_copy: NDArray[np.bool_]  # autocast's, of a block's matrix
    is_rounding: NDArray[np.bool_]  # a copy of a roundable matrix

    def without_roundings(self) -> "Timeline":
        """Return what remains if the frozen matrices are in the precision of the pass already."""
        return self._replace(changes=np.where(self.is_rounding, 0, self.changes))

    def peak(self, tensor: int = 1, expert: int = 1, gradients: bool = True, copies: bool = True) -> float:
        """Return the most bytes that one rank holds at these sizes of tensor and expert parallelism."""
        own = self.changes / np.array([1, tensor, tensor * expert])[self.divided_by]
        counted = (gradients | ~self.is_gradient) & (copies | ~self.is_copy)
        return float(own[counted].cumsum().max(initial=0))


@dataclass(slots=True)
class _Allocation:
    size: int
    divided_by: DividedBy
    weight: WeightInfo | None  # if it is one, or a copy of one
    is_gradient: bool = False
    count: int = 1  # how many like it are held; 0 once it is freed
    finalizer: Any = None


@dataclass
class Recording:
    """Part of a pass, which can be replayed: what it left in memory, and its FLOPs."""

    kept: list[_Allocation]
    flops: float = 0.0
    replays: int = 0


class MemoryTracker:
    """Records the operations that it is called with, and which of their results a layout would divide."""

    def __init__(self, weights: Mapping[Tensor, WeightInfo]) -> None:
        self.flops = 0.0
        self._events: list[tuple[_Allocation, int]] = []  # each with the change in its count
        self._weights = weights
        # By the `id` of the storage, which has one Python object for as long as it lives.
        self._live = {id(p.untyped_storage()): _Allocation(0, w.divided_by, w) for p, w in weights.items()}

    def __call__(self, func: Any, args: Sequence[Any], result: Any) -> None:
        self.flops += _count_flops(func.overloadpacket, args)
        if func._schema.is_mutable:
            return
        for tensor in iter_tensors(result):
            if not (tensor.is_meta or tensor.is_sparse or self._find(tensor)):
                self._allocate(tensor.untyped_storage(), *self._propagate(func.overloadpacket, args, tensor))

    def mark_gradients(self) -> None:
        """Mark the weights' present gradients as such. Each is divided as its weight is."""
        for parameter, weight in self._weights.items():
            allocation = None if parameter.grad is None else self._find(parameter.grad)
            if allocation:
                allocation.is_gradient, allocation.divided_by = True, weight.divided_by

    @contextmanager
    def record(self) -> Iterator[Recording]:
        """Yield a recording of the work within the block, which is complete when the block ends."""
        recording, first, before = Recording([]), len(self._events), self.flops
        yield recording
        recording.kept = [each for each, change in self._events[first:] if change > 0 and each.count]
        recording.flops = self.flops - before

    def replay(self, recording: Recording) -> None:
        """Count the recorded work again. What that leaves in memory is freed with what the original left."""
        self.flops += recording.flops
        recording.replays += 1
        for allocation in recording.kept:
            if allocation.count:
                allocation.count += 1
                self._events.append((allocation, 1))

    def replay_backward(self, recording: Recording, input: Tensor, output: Tensor) -> None:
        """Count the backward pass from `output` to `input`, with any recomputation, for each replay too."""
        begun: list[float] = []  # stays empty if the loss has no use for the output

        def end(_: Tensor) -> None:
            if begun:
                self.flops += recording.replays * (self.flops - begun.pop())

        assert output.grad_fn is not None
        # A node's hook comes after the tensor's, which may end the next recording's backward pass.
        output.grad_fn.register_prehook(lambda _: begun.append(self.flops))
        input.register_hook(end)

    def timeline(self) -> Timeline:
        """Return the allocations and releases so far."""
        plain = WeightInfo()
        rows = [
            (count * each.size, each.divided_by, each.is_gradient, weight.in_block, weight.is_roundable)
            for each, count in list(self._events)
            for weight in [each.weight or plain]
        ]
        changes, divided_by, *flags = np.array(rows, np.int64).reshape(-1, 5).T
        return Timeline(changes, divided_by, *(flag > 0 for flag in flags))

    def _propagate(self, op: Any, args: Sequence[Any], result: Tensor) -> tuple[DividedBy, WeightInfo | None]:
        """Return how a result is divided, which follows from the arguments, and any weight that it copies."""
        source = self._find(args[0]) if op is _aten._to_copy else None
        if source:
            return source.divided_by, source.weight
        if op in _PRODUCTS:
            right = args[_PRODUCTS[op] + 1]
            source = self._find(right)
            if source and source.weight:
                forward = right.stride(-2) == 1  # which takes the weight transposed
                return DividedBy(source.weight.split == ("column" if forward else "row")), None
        sources = filter(None, map(self._find, iter_tensors(args)))
        divided = result.ndim > 1 and any(each.divided_by and not each.weight for each in sources)
        return DividedBy(divided), None

    def _find(self, tensor: Tensor) -> _Allocation | None:
        return None if tensor.is_sparse else self._live.get(id(tensor.untyped_storage()))

    def _allocate(self, storage: Any, divided_by: DividedBy, weight: WeightInfo | None) -> None:
        key, allocation = id(storage), _Allocation(storage.nbytes(), divided_by, weight)
        allocation.finalizer = weakref.ref(storage, lambda _: self._free(self._live.pop(key)))
        self._live[key] = allocation
        self._events.append((allocation, 1))

    def _free(self, allocation: _Allocation) -> None:
        self._events.append((allocation, -allocation.count))
        allocation.count = 0


def _count_flops(op: Any, args: Sequence[Any]) -> float:
    if op in _PRODUCTS:
        left, right = args[_PRODUCTS[op] :][:2]
        return 2 * left.numel() * right.size(-1)
    if op in _ATTENTIONS:
        first, flag, products = _ATTENTIONS[op]
        causal = len(args) > flag and args[flag]
        return (1 if causal else 2) * products * args[first].numel() * args[first + 1].size(-2)
    return 0
