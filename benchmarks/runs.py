"""Turns of many steps. A GPU runs behind its host, which a wait after each step would put an end to."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.turns import Side, end_turn
from benchmarks.workloads import WARM_UP_STEPS


class Run(NamedTuple):
    speed: float  # tokens or chats a second
    peak_bytes: int


def pace(run_steps: int) -> Callable[[int], object]:
    """Return what a side calls with each step's count. With no `run_steps`, each step is a turn."""
    return _Runs(run_steps).stepped if run_steps else end_turn


def steps_for(rounds: int, run_steps: int) -> int:
    """Return how many steps to start a side with. It is stopped before the last."""
    return WARM_UP_STEPS + rounds * (WARM_UP_STEPS + run_steps) + 1


def timed_steps(rounds: int, run_steps: int) -> list[range]:
    """Return the steps that each round times, counted from 0."""
    ends = (steps_for(done, run_steps) - 1 for done in range(1, rounds + 1))
    return [range(end - run_steps, end) for end in ends]


def run(side: Side) -> Run:
    """Time one run of a side that has had a first turn, in which it compiled what it needs."""
    _, timed, last = (side.begin().wait() for _ in range(3))
    return Run(timed.count / timed.seconds, last.count)


class _Runs:
    """A run is three turns: some steps that take memory, the timed ones, and giving the memory back."""

    def __init__(self, run_steps: int) -> None:
        self._steps, self._taken, self._count = WARM_UP_STEPS + run_steps, -WARM_UP_STEPS, 0

    def stepped(self, count: int) -> None:
        import torch  # only now, so that a side sets it up in its own way

        self._taken += 1
        self._count += count
        if self._taken in (WARM_UP_STEPS, self._steps):
            torch.cuda.synchronize()
            end_turn(self._count)
            self._count = 0
        if self._taken in (0, self._steps):
            peak, self._taken = torch.cuda.max_memory_allocated(), 0
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            end_turn(peak)
