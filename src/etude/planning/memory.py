"""The most memory that a process holds, under any layout, from a rehearsal in one process."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass

from torch import Tensor

from etude.parallel.device import DTYPES
from etude.parallel.mixed_precision import gather_dtype
from etude.parallel.plan import repeated_blocks
from etude.planning.machine import Machine
from etude.planning.rehearsal import Rehearsal
from etude.planning.stage import Arrangement

# What an allocator that keeps freed memory cannot use again, as a share of what comes and goes.
_HEAP_HOLES, _HOLES_OF_MANY_SIZES, _ACCELERATOR_HOLES = 0.25, 0.8, 0.1
_KERNELS_BYTES = 100 * 10**6  # on a CPU: code and buffers that the first step brings in
_COMPILER_BYTES = 100 * 10**6  # whose code PyTorch also imports to split weights or to recompute
_ACCELERATOR_BYTES = 2 * 10**9  # the context, the libraries' workspaces and the loss's larger chunk


@dataclass(frozen=True)
class Memory:
    """Bytes in one process, at its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # and the update's scratch, the carried state and the allocator's holes
    exchange: int  # gathered shards, or the replicas' buckets
    process: int
    on_host: int = 0  # offloaded, and so no part of the total

    @property
    def total(self) -> int:
        return sum(astuple(self)) - self.on_host


def memory_of(
    rehearsal: Rehearsal, arrangement: Arrangement, machine: Machine, resident: int, size: int | None = None
) -> Memory:
    """At a micro-batch of `size`, or else the arrangement's. With 0, no pass is counted."""
    stage, update, on_cpu = rehearsal.stage, rehearsal.update, machine.device == "cpu"
    size = stage.micro_batch_size(arrangement, machine) if size is None else size
    process, offloads = _Process(rehearsal, arrangement, machine, size), arrangement.offload and not on_cpu
    state = process.weights, process.gradients, process.optimizer

    activations = max(process.passing(), 0 if offloads else update.scratch)
    renewed = activations + (0 if process.splits else process.gradients)
    if not on_cpu:
        activations += _ACCELERATOR_HOLES * renewed
    elif not process.splits:  # or freed memory goes back to the system
        activations += (_HOLES_OF_MANY_SIZES if size and stage.varies(size) else _HEAP_HOLES) * renewed
    carried = sum(tensor.nbytes for tensor in stage.objective.initial_carry().values())
    activations += 2 * stage.rows(arrangement) * carried  # the last step's and this one's

    compiles = process.splits or arrangement.activation_checkpointing or stage.config.train.compile
    weights, gradients, optimizer = (0 if offloads else round(part) for part in state)
    return Memory(
        weights,
        gradients,
        optimizer,
        activations=round(activations),
        exchange=round(process.exchange()),
        process=resident + _KERNELS_BYTES + _COMPILER_BYTES * compiles if on_cpu else _ACCELERATOR_BYTES,
        on_host=round(sum(state)) if offloads else 0,
    )


class _Process:
    """Its part of what the rehearsal held whole."""

    def __init__(self, rehearsal: Rehearsal, arrangement: Arrangement, machine: Machine, size: int) -> None:
        self._gather_dtype = gather_dtype(arrangement.shard, DTYPES[machine.precision])
        self._rehearsal, self._arrangement, self._size = rehearsal, arrangement, size
        self._trained = rehearsal.update.state.keys()
        self._accumulates = 0 < size < rehearsal.stage.rows(arrangement)
        self._pieces = 1, arrangement.tensor, arrangement.tensor * arrangement.expert  # by `Cut`
        self.splits = arrangement.shard or self._pieces[-1] > 1
        shards = arrangement.replicas, arrangement.processes, arrangement.processes
        parts = shards if arrangement.shard else self._pieces
        held = {parameter: 1 / parts[weight.cut] for parameter, weight in rehearsal.weights.items()}
        self.weights = sum(parameter.nbytes * share for parameter, share in held.items())
        self.gradients = sum(parameter.nbytes * held[parameter] for parameter in self._trained)
        self.optimizer = sum(state * held[parameter] for parameter, state in rehearsal.update.state.items())

    def passing(self) -> float:
        """The most that a pass adds to the weights, their gradients and the optimizer's state."""
        if not self._size:
            return 0.0
        own, timeline = self._arrangement, self._rehearsal.one_pass(self._size, self._arrangement).timeline
        if not (self._accumulates or own.replicas > 1 or own.shard):  # gradients come as activations go
            return timeline.peak(own.tensor, own.expert) - self.gradients
        yet_to_add = 0 if self.splits else max(parameter.nbytes for parameter in self._trained)
        copies = self._gather_dtype is None  # or the blocks arrive in 16 bits, as `exchange` counts them
        return timeline.peak(own.tensor, own.expert, gradients=False, copies=copies) + yet_to_add

    def exchange(self) -> float:
        if self._arrangement.replicas == 1 and not self._arrangement.shard:
            return 0.0
        blocks = [set(block.parameters()) for block in repeated_blocks(self._rehearsal.stage.objective)]
        rest = self._rehearsal.weights.keys() - {parameter for block in blocks for parameter in block}
        leaving = self._gathered(rest & self._trained)
        if not self._arrangement.shard:  # until a step's last pass, each gradient is there twice
            return self.gradients * self._accumulates + leaving * self.splits
        # The tables stay gathered. One block is gathered as another's gradients leave, each through a copy.
        # Only the gradients' copy, which is for the reduction, is in fp32 whatever the precision.
        share = self._gather_dtype.itemsize / 4 if self._gather_dtype else 1
        in_transit = (
            2 * share * self._gathered(own) + (share + 1) * self._gathered(own & self._trained)
            for own in blocks
        )
        return self._gathered(rest) + 2 * leaving + max(in_transit, default=0)

    def _gathered(self, parameters: Iterable[Tensor]) -> float:
        return sum(each.nbytes / self._pieces[self._rehearsal.weights[each].cut] for each in parameters)
