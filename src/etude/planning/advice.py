"""Keys under which a run would fit. Those that cost the least speed are tried first."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

from etude.config.keys import Settings
from etude.parallel.layouts import splits_that_work
from etude.planning.machine import Machine
from etude.planning.memory import Memory, memory_of
from etude.planning.rehearsal import Rehearsal
from etude.planning.stage import Arrangement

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
    splits = splits_that_work(processes, setup.architecture, _MOST_TENSOR)
    splits.sort(key=lambda split: split != (asked.tensor, asked.expert))
    if processes == asked.processes:
        yield asked
    for offload, (tensor, expert), recompute in product(offloads, splits, recomputes):
        shard = offload or processes > tensor
        yield Arrangement(processes, shard, tensor, expert, offload, recompute, asked.micro_batch_size)
