"""The memory that some work takes as it goes, and the operations in its matrix products."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from etude.distributed.layouts import fp32_layers
from etude.distributed.parallelize import repeated_blocks
from etude.model.attention import Attention
from etude.model.experts import Experts, StackedBranchOutput
from etude.model.layers import MLP, BranchOutput
from etude.model.networks import Network
from etude.planning.fake_tensors import tensors_in

_aten = torch.ops.aten
# Where each has its left factor.
_PRODUCTS = {_aten.mm: 0, _aten.bmm: 0} | dict.fromkeys(
    (_aten.addmm, _aten.addmm_, _aten.baddbmm, _aten.baddbmm_), 1
)
# Where each has its queries and `is_causal`, and how many products of the scores' size it makes.
_ATTENTIONS = {
    _aten._scaled_dot_product_flash_attention_for_cpu: (0, 4, 2),
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: (1, 7, 5),
}


class Cut(IntEnum):
    """What divides a tensor between processes, beside sharding."""

    NONE = 0
    TENSOR = 1
    EXPERT = 2  # and `parallel.tensor` too


class Weight(NamedTuple):
    cut: Cut = Cut.NONE
    widens: bool = False  # each process gets some of the outputs
    narrows: bool = False  # each has some of the inputs
    in_block: bool = False  # it is among a block's matrices, which shards gather in the precision of a pass


def weights_of(root: nn.Module) -> dict[Tensor, Weight]:
    """As `parallel/tensor.py` and `parallel/experts.py` would cut them."""
    weights: dict[Tensor, Weight] = dict.fromkeys(root.parameters(), Weight())
    for module in root.modules():
        if isinstance(module, Network) and module.capabilities.tensor_parallel:
            weights |= dict.fromkeys(module.vocabulary_tensors(), Weight(Cut.TENSOR))
        for layer in module.children() if isinstance(module, Attention | MLP | Experts) else ():
            if (matrix := getattr(layer, "weight", None)) is not None and matrix.ndim > 1:
                ends = isinstance(layer, BranchOutput | StackedBranchOutput)
                weights[matrix] = Weight(Cut.EXPERT if matrix.ndim == 3 else Cut.TENSOR, not ends, ends)
    for block in repeated_blocks(root):
        unrounded = {parameter for layer in fp32_layers(block) for parameter in layer.parameters()}
        for parameter in set(block.parameters()) - unrounded:
            weights[parameter] = weights[parameter]._replace(in_block=True)
    return weights


class Timeline(NamedTuple):
    """Each allocation and release, in order."""

    changes: NDArray[np.int64]
    cuts: NDArray[np.int64]
    of_gradients: NDArray[np.bool_]
    of_copies: NDArray[np.bool_]  # autocast's, of the blocks' matrices

    def peak(self, tensor: int = 1, expert: int = 1, gradients: bool = True, copies: bool = True) -> float:
        own = self.changes / np.array([1, tensor, tensor * expert])[self.cuts]
        counted = (gradients | ~self.of_gradients) & (copies | ~self.of_copies)
        return float(own[counted].cumsum().max(initial=0))


@dataclass(slots=True)
class _Block:
    size: int
    cut: Cut
    weight: Weight | None  # if it is one, or a copy of one
    is_gradient: bool = False
    copies: int = 1  # that are held; 0 once it is freed
    watch: Any = None


@dataclass
class Excerpt:
    """Part of the work: what it left in memory, and its operations."""

    kept: list[_Block]
    operations: float
    repeats: int = 0


class Ledger:
    """A witness for `Hollow`. It follows which activations would be divided with the weights."""

    def __init__(self, weights: Mapping[Tensor, Weight]) -> None:
        self.operations = 0.0
        self._events: list[tuple[_Block, int]] = []
        self._weights = weights
        self._live = {_place(tensor): _Block(0, own.cut, own) for tensor, own in weights.items()}

    def __call__(self, func: Any, args: Sequence[Any], result: Any) -> None:
        self.operations += _operations(func.overloadpacket, args)
        if func._schema.is_mutable:
            return
        for tensor in tensors_in(result):
            if not (tensor.is_meta or tensor.is_sparse or _place(tensor) in self._live):
                self._add(tensor.untyped_storage(), *self._descent(func.overloadpacket, args, tensor))

    def mark_gradients(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None and (block := self._block(parameter.grad)):
                block.is_gradient, block.cut = True, self._weights[parameter].cut

    @contextmanager
    def excerpt(self) -> Iterator[Excerpt]:
        excerpt, first, before = Excerpt([], 0.0), len(self._events), self.operations
        yield excerpt
        excerpt.kept = [block for block, change in self._events[first:] if change > 0 and block.copies]
        excerpt.operations = self.operations - before

    def repeat(self, excerpt: Excerpt) -> None:
        """As if it had been done again. What that leaves is freed with what the first left."""
        self.operations += excerpt.operations
        excerpt.repeats += 1
        for block in excerpt.kept:
            if block.copies:
                block.copies += 1
                self._events.append((block, 1))

    def repeat_backward(self, excerpt: Excerpt, input: Tensor, output: Tensor) -> None:
        """Count the way back from its output to its input, with any recomputation, for each repeat too."""
        begun: list[float] = []  # stays empty if the loss has no use for the output

        def end(_: Tensor) -> None:
            if begun:
                self.operations += excerpt.repeats * (self.operations - begun.pop())

        assert output.grad_fn is not None
        # A node's hook comes after the tensor's, which may end the next excerpt.
        output.grad_fn.register_prehook(lambda _: begun.append(self.operations))
        input.register_hook(end)

    def timeline(self) -> Timeline:
        rows = [
            (count * block.size, block.cut, block.is_gradient, bool(block.weight and block.weight.in_block))
            for block, count in list(self._events)
        ]
        changes, cuts, of_gradients, of_copies = np.array(rows, np.int64).reshape(-1, 4).T
        return Timeline(changes, cuts, of_gradients > 0, of_copies > 0)

    def _descent(self, operation: Any, args: Sequence[Any], result: Tensor) -> tuple[Cut, Weight | None]:
        """How a result is cut; and the weight, if it is a copy of one."""
        if operation is _aten._to_copy and (source := self._block(args[0])):
            return source.cut, source.weight
        if operation in _PRODUCTS:
            right = args[_PRODUCTS[operation] + 1]
            if (source := self._block(right)) and source.weight:
                forward = right.stride(-2) == 1  # which takes the weight transposed
                return Cut(source.weight.widens if forward else source.weight.narrows), None
        sources = filter(None, map(self._block, tensors_in(args)))
        return Cut(result.ndim > 1 and any(each.cut and not each.weight for each in sources)), None

    def _block(self, tensor: Tensor) -> _Block | None:
        return None if tensor.is_sparse else self._live.get(_place(tensor))

    def _add(self, storage: Any, cut: Cut, weight: Weight | None) -> None:
        place, block = id(storage), _Block(storage.nbytes(), cut, weight)
        block.watch = weakref.ref(storage, lambda _: self._free(self._live.pop(place)))
        self._live[place] = block
        self._events.append((block, 1))

    def _free(self, block: _Block) -> None:
        self._events.append((block, -block.copies))
        block.copies = 0


def _place(tensor: Tensor) -> int:
    """A storage has one Python object for as long as it lives."""
    return id(tensor.untyped_storage())


def _operations(operation: Any, args: Sequence[Any]) -> float:
    if operation in _PRODUCTS:
        left, right = args[_PRODUCTS[operation] :][:2]
        return 2 * left.numel() * right.size(-1)
    if operation in _ATTENTIONS:
        first, flag, products = _ATTENTIONS[operation]
        causal = len(args) > flag and args[flag]
        return (1 if causal else 2) * products * args[first].numel() * args[first + 1].size(-2)
    return 0
