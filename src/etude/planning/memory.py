"""The most memory that a process holds, under any layout, from a rehearsal in one process.

Keys under which a run would fit. Those that cost the least speed are tried first.

The most that a run's folder comes to hold.
"""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path

from torch import Tensor

from etude.config.settings import Settings
from etude.data.io.cache import Cache
from etude.distributed.device import DTYPES
from etude.distributed.layouts import gather_dtype, list_valid_splits
from etude.distributed.parallelize import repeated_blocks
from etude.optim.schedule import Schedule
from etude.planning.dry_run import Rehearsal
from etude.planning.machine import Machine
from etude.planning.phase import Arrangement, Stage
from etude.runs.run_folder import RunFolder
from etude.training.weights import saved_tensors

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


_MOST_TENSOR = 8  # its processes should share a machine
_MOST_DEVICES = 4096


@dataclass(frozen=True)
class Suggestion:
    settings: Settings
    devices: int | None  # that it needs, if there are too few
    memory: Memory


@dataclass(frozen=True)
class Estimates:
    """Over all the phases that are left."""

    rehearsals: Sequence[Rehearsal]
    machine: Machine
    resident: int  # what a process holds before it has a model

    def memory(self, arrangement: Arrangement, size: int | None = None) -> Memory:
        each = (memory_of(own, arrangement, self.machine, self.resident, size) for own in self.rehearsals)
        return max(each, key=lambda memory: memory.total)

    def fits(self, arrangement: Arrangement, size: int | None = None) -> bool:
        memory, processes = self.memory(arrangement, size), arrangement.processes
        return memory.total <= self.machine.room(processes) and (
            not memory.on_host or memory.on_host <= self.machine.host_room(processes)
        )

    def with_micro_batch(self, arrangement: Arrangement) -> Arrangement:
        """The one that it would take, or else the first half, quarter and so on of that to fit."""
        size = max(own.stage.micro_batch_size(arrangement, self.machine) for own in self.rehearsals)
        while size > 1 and not self.fits(arrangement):
            arrangement = replace(arrangement, micro_batch_size=(size := -(-size // 2)))
        return arrangement


def suggest(
    estimates: Estimates, asked: Arrangement, is_accepted: Callable[[int, int], bool]
) -> Suggestion | None:
    """`is_accepted` says whether the objective takes a `parallel.tensor` and a `parallel.expert`."""
    machine, config, is_accepted = estimates.machine, estimates.rehearsals[0].stage.config, cache(is_accepted)
    given = asked.settings | {"parallel.processes": config.parallel.processes or 1}
    apart = replace(estimates, machine=replace(machine, shared=False))
    more = [2**power for power in range(machine.devices.bit_length(), _MOST_DEVICES.bit_length())]
    counts = [(estimates, asked.processes), (estimates, machine.devices)]
    counts += [(apart, count) for count in more if machine.device != "mps"]
    for judge, processes in counts:
        for layout in _layouts(judge, asked, processes):
            # What needs no rehearsal is asked first.
            if judge.fits(layout, 0) and is_accepted(layout.tensor, layout.expert) and judge.fits(layout, 1):
                found = judge.with_micro_batch(layout)
                changes = {key: value for key, value in found.settings.items() if value != given[key]}
                return Suggestion(changes, processes if judge is apart else None, judge.memory(found))
    return None


def _layouts(estimates: Estimates, asked: Arrangement, processes: int) -> Iterator[Arrangement]:
    machine, setup = estimates.machine, estimates.rehearsals[0].stage.objective.setup
    offloads = sorted({asked.offload, machine.device == "cuda" and processes <= machine.devices})
    recomputes = sorted({asked.activation_checkpointing, machine.device != "mps"})
    splits = list_valid_splits(processes, setup.architecture, _MOST_TENSOR)
    splits.sort(key=lambda split: split != (asked.tensor, asked.expert))
    if processes == asked.processes:
        yield asked
    for offload, (tensor, expert), recompute in product(offloads, splits, recomputes):
        shard = offload or processes > tensor
        yield Arrangement(processes, shard, tensor, expert, offload, recompute, asked.micro_batch_size)


@dataclass(frozen=True)
class Disk:
    """In bytes."""

    total: int  # in the run folder at its fullest
    checkpoint: int
    checkpoints: int  # the most at a time, with one that is being written
    model: int
    used: int  # by the run so far
    free: int
    cache: int  # all that it holds, with this run's data


def disk_of(rehearsals: Sequence[Rehearsal], folder: RunFolder, seconds: float) -> Disk:
    stages = [own.stage for own in rehearsals]
    objective, config = stages[0].objective, stages[0].config
    texts = sum(len(text.encode()) for text in objective.setup.corpus.tokenizer.files().values())
    checkpoint = _bytes(saved_tensors(objective).values()) + sum(rehearsals[0].update.state.values()) + texts
    checkpoint += max(own.batch_size * _bytes(own.objective.initial_carry().values()) for own in stages)
    model = sum(_bytes(network.parameters()) + texts for network in objective.networks().values())

    by_the_clock = int(seconds / 60 / config.checkpoint.minutes) if config.checkpoint.minutes else 0
    written = len(folder.checkpoints.steps()) or int(stages[0].progress.step > 0)  # a branch copies one
    written += by_the_clock + sum(map(_saves, stages))
    beside = max((own.validations > 1) + _has_stable_step(own) for own in stages)
    beside += 2 * (config.train.rollback.ratio is not None)  # one to go back to, and the best before that
    kept = min(written, config.checkpoint.keep + beside) if config.checkpoint.keep else written
    most = min(written, kept + 1)
    return Disk(
        total=max(most * checkpoint, kept * checkpoint + model) + texts,
        checkpoint=checkpoint,
        checkpoints=most,
        model=model,
        used=_bytes_under(folder.path) if folder.exists else 0,
        free=shutil.disk_usage(nearest_existing(folder.path)).free,
        cache=_bytes_under(Cache(config.data.cache).folder),
    )


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def _saves(stage: Stage) -> int:
    """At the most: each validation may find a better model."""
    routine, first = (
        stage.times_due(stage.config.checkpoint.every),
        stage.config.train.rollback.ratio is not None,
    )
    return min(stage.steps_left, routine + max(0, stage.validations - 1) + _has_stable_step(stage)) + first


def _has_stable_step(stage: Stage) -> bool:
    progress, steps = stage.progress, stage.length.steps
    stable = Schedule(stage.config.optim, steps, progress.branched_at, progress.phase_start).last_stable_step
    return 0 < (stable or 0) < steps


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _bytes_under(folder: Path) -> int:
    total = 0
    with suppress(OSError):  # a run may be pruning it
        for path in folder.rglob("*"):
            total += path.stat().st_size if path.is_file() else 0
    return total
