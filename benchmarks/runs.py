"""Turns of many steps. A GPU runs behind its host, which a wait after each step would put an end to."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.turns import Side, end_turn
from benchmarks.workloads import WARM_UP_STEPS


class Run(NamedTuple):
    tokens_per_second: float
    peak_bytes: int


def pace(run_steps: int) -> Callable[[int], None]:
    """Return what a side calls with each step's tokens. With no `run_steps`, each step is a turn."""
    return _Runs(run_steps).stepped if run_steps else end_turn


def steps_for(rounds: int, run_steps: int) -> int:
    """Return how many steps to start a side with. It is stopped before the last."""
    return WARM_UP_STEPS + rounds * (WARM_UP_STEPS + run_steps) + 1


def run(side: Side) -> Run:
    """Time one run of a side that has had a first turn, in which it compiled what it needs."""
    _, timed, last = (side.begin().wait() for _ in range(3))
    return Run(timed.tokens / timed.seconds, last.tokens)


class _Runs:
    """A run is three turns: some steps that take memory, the timed ones, and giving the memory back."""

    def __init__(self, run_steps: int) -> None:
        self._steps, self._taken, self._tokens = WARM_UP_STEPS + run_steps, -WARM_UP_STEPS, 0

    def stepped(self, tokens: int) -> None:
        self._taken += 1
        self._tokens += tokens
        if self._taken in (WARM_UP_STEPS, self._steps):
            torch.cuda.synchronize()
            end_turn(self._tokens)
            self._tokens = 0
        if self._taken in (0, self._steps):
            peak, self._taken = torch.cuda.max_memory_allocated(), 0
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            end_turn(peak)
