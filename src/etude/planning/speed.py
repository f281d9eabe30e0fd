"""How long a run takes: from a few real steps where those are cheap, and else from its operations."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from statistics import median

import torch

from etude.distributed.device import DTYPES, find_device, free_memory
from etude.planning.dry_run import Rehearsal
from etude.planning.machine import Machine
from etude.planning.phase import Arrangement

_CPU_UTILISATION, _ACCELERATOR_UTILISATION = 0.6, 0.4
_LONGEST_TIMED_STEP = 5.0  # seconds, as its operations suggest
_SECONDS_TIMED, _FEWEST_TIMED = 2.0, 2
_SECONDS_FOR_THE_RATE = 1.0
_FORWARD_SHARE = 1 / 3


@dataclass(frozen=True)
class Time:
    """Of the steps that are left and their validations. Either some steps were timed, or there is a rate."""

    seconds: float
    seconds_per_step: float
    operations: float  # in all the processes together
    steps_timed: int = 0
    tflops: float | None = None  # of a process
    utilisation: float | None = None


def time_of(rehearsals: Sequence[Rehearsal], arrangement: Arrangement, machine: Machine, memory: int) -> Time:
    """Nothing can be rehearsed after this."""
    training = scoring = 0.0
    steps, first = sum(own.stage.steps_left for own in rehearsals), rehearsals[0]
    if not steps:
        return Time(0.0, 0.0, 0.0)
    for own in rehearsals:
        stage = own.stage
        each = _for_a_token(own, arrangement, machine)
        training += stage.tokens.number * each + stage.steps_left * own.update.operations
        scoring += _scored_tokens(own) * each * _FORWARD_SHARE
    utilisation = _CPU_UTILISATION if machine.device == "cpu" else _ACCELERATOR_UTILISATION
    threads = first.stage.config.train.threads or torch.get_num_threads()
    tflops = machine.tflops or _matrix_tflops(machine.device, machine.precision, threads)
    tflops /= arrangement.processes if machine.shared else 1
    operations, rate = training + scoring, 1e12 * tflops * utilisation
    if (
        machine.tflops is None
        and arrangement.processes == 1
        and not (arrangement.offload or first.failure)
        and training / steps / rate <= _LONGEST_TIMED_STEP
        and 2 * memory <= free_memory(find_device(machine.device), 1)
    ):
        rates = _measured_rates(first, arrangement, machine, most=steps // 20)
        return Time(operations / median(rates), training / steps / median(rates), operations, len(rates))
    total = operations * arrangement.processes
    return Time(operations / rate, training / steps / rate, total, 0, tflops, utilisation)


def _for_a_token(rehearsal: Rehearsal, arrangement: Arrangement, machine: Machine) -> float:
    """The operations in the busiest process, for each token of the whole batch."""
    stage = rehearsal.stage
    whole = rehearsal.one_pass(stage.micro_batch_size(arrangement, machine), arrangement).operations
    return max(1.0, whole) * stage.rows(arrangement) / stage.batch_size / arrangement.tensor


def _scored_tokens(rehearsal: Rehearsal) -> float:
    """A run also validates before its first step, and ends with its test."""
    stage, splits = rehearsal.stage, rehearsal.stage.splits
    most = (stage.config.eval.max_batches or 2**62) * stage.batch_size
    validations = stage.validations + (stage.progress.step == stage.progress.branched_at)
    examples = validations * sum(min(len(own), most) for own in splits.valid.values())
    if stage.progress.phase + 1 >= len(stage.config.phases or ()):
        examples += sum(map(len, splits.test.values()))
    return examples * splits.tokens_per_example


def _measured_rates(
    rehearsal: Rehearsal, arrangement: Arrangement, machine: Machine, most: int
) -> list[float]:
    each, update = _for_a_token(rehearsal, arrangement, machine), rehearsal.update.operations
    rates, spent = list[float](), 0.0
    with closing(
        rehearsal.timed(rehearsal.stage.micro_batch_size(arrangement, machine), arrangement)
    ) as steps:
        next(steps)  # which waits for fresh memory
        while len(rates) < _FEWEST_TIMED or (len(rates) < most and spent < _SECONDS_TIMED):
            seconds, tokens = next(steps)
            rates.append((tokens * each + update) / seconds)
            spent += seconds
    return rates


@cache
def _matrix_tflops(device: str, precision: str, threads: int) -> float:
    """Of the smallest square product that takes long enough to time."""

    def seconds(size: int) -> float:
        matrix, started = torch.ones(size, size, dtype=DTYPES[precision], device=device), time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        return time.perf_counter() - started

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for size in (2**power for power in range(8, 14)):
            if (best := min(seconds(size) for _ in range(3))) > 0.01:
                break
        # Threads that have just woken may share a core for a while.
        deadline = time.perf_counter() + _SECONDS_FOR_THE_RATE * (threads > 1)
        while time.perf_counter() < deadline:
            best = min(best, seconds(size))
    finally:
        torch.set_num_threads(before)
    return 2 * size**3 / best / 1e12
