"""How long a run takes: from a few real steps where those are cheap, and else from its FLOPs."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from statistics import median

import torch

from etude.distributed.device import DTYPES, find_device, free_memory
from etude.objectives.base import OnPolicy
from etude.ops.matmul import matmul
from etude.planning.dry_run import DryRun
from etude.planning.machine import Machine
from etude.planning.phase import RemainingPhase, Strategy

_CPU_UTILISATION, _ACCELERATOR_UTILISATION = 0.6, 0.4
_LONGEST_TIMED_STEP = 5.0  # seconds, as its FLOPs suggest
_SECONDS_TIMED, _MIN_TIMED_STEPS = 2.0, 2
_SECONDS_FOR_TFLOPS = 1.0
_FORWARD_SHARE = 1 / 3  # of the FLOPs of a forward and backward pass
_SAMPLING_SLOWDOWN = 3  # a token takes about this many times as long to generate as to read


@dataclass(frozen=True)
class Time:
    """How long the steps that are left and their validations take: from timed steps, or else by `tflops`."""

    seconds: float
    seconds_per_step: float
    operations: float  # the FLOPs of all the ranks together
    steps_timed: int = 0
    tflops: float | None = None  # of a rank
    utilisation: float | None = None


def estimate_time(dry_runs: Sequence[DryRun], strategy: Strategy, machine: Machine, memory: int) -> Time:
    """Estimate the time of a run whose peak is `memory` bytes. No pass can be traced after this."""
    training = scoring = idle = 0.0
    steps, first = sum(run.phase.steps_left for run in dry_runs), dry_runs[0]
    if not steps:
        return Time(0.0, 0.0, 0.0)
    for run in dry_runs:
        phase, per_token = run.phase, _flops_per_token(run, strategy)
        # Muon's matrices are dealt out by shape, so no more ranks share its work than there are blocks.
        workers = min(strategy.processes, run.objective.setup.architecture.layers)
        training += phase.tokens.number * per_token + phase.steps_left * run.update_cost.flops / workers
        if isinstance(run.objective, OnPolicy):
            sampling = phase.tokens.number * per_token * _FORWARD_SHARE
            training, idle = training + sampling, idle + sampling * (_SAMPLING_SLOWDOWN - 1)
        scoring += _held_out_tokens(phase) * per_token * _FORWARD_SHARE
    utilisation = _CPU_UTILISATION if machine.device == "cpu" else _ACCELERATOR_UTILISATION
    threads = first.phase.config.train.threads or torch.get_num_threads()
    tflops = machine.tflops or _measure_tflops(machine.device, machine.precision, threads)
    tflops /= strategy.processes if machine.shared else 1
    flops, speed = training + scoring, 1e12 * tflops * utilisation
    whole, per_step = flops + idle, (training + idle) / steps  # in the FLOPs that the time would allow
    if (
        machine.tflops is None
        and strategy.processes == 1
        and not (strategy.offload or first.failure)
        and per_step / speed <= _LONGEST_TIMED_STEP
        and 2 * memory <= free_memory(find_device(machine.device), 1)
    ):
        speeds = _measure_speeds(first, strategy, max_steps=steps // 20)
        return Time(whole / median(speeds), per_step / median(speeds), flops, len(speeds))
    return Time(whole / speed, per_step / speed, flops * strategy.processes, 0, tflops, utilisation)


def _flops_per_token(run: DryRun, strategy: Strategy) -> float:
    """Return the FLOPs of the busiest rank, for each token of the global batch."""
    phase = run.phase
    whole = run.pass_cost(phase.micro_batch_size(strategy, run.machine), strategy).flops_per_token
    return max(1.0, whole) * phase.rows_per_rank(strategy) / phase.batch_size / strategy.tensor


def _held_out_tokens(phase: RemainingPhase) -> float:
    """Return the tokens that a phase scores. A run also validates at its start, and ends with its test."""
    config, splits, progress = phase.config, phase.splits, phase.progress
    most = (config.eval.max_batches or 2**62) * phase.batch_size
    validations = phase.validations + (progress.step == progress.branched_at)
    examples = validations * sum(min(len(own), most) for own in splits.valid.values())
    if progress.phase + 1 >= len(config.phases or ()):
        examples += sum(map(len, splits.test.values()))
    return examples * splits.tokens_per_example


def _measure_speeds(run: DryRun, strategy: Strategy, max_steps: int) -> list[float]:
    """Return the FLOP/s of each of a few real steps."""
    per_token, update = _flops_per_token(run, strategy), run.update_cost.flops
    speeds, spent = list[float](), 0.0
    with closing(run.time_steps(strategy)) as steps:
        next(steps)  # the first waits for fresh memory
        while len(speeds) < _MIN_TIMED_STEPS or (len(speeds) < max_steps and spent < _SECONDS_TIMED):
            seconds, tokens = next(steps)
            speeds.append((tokens * per_token + update) / seconds)
            spent += seconds
    return speeds


@cache
def _measure_tflops(device: str, precision: str, threads: int) -> float:
    """Return the TFLOP/s of the smallest square matrix product that takes long enough to time."""

    def seconds(size: int) -> float:
        matrix, started = torch.ones(size, size, dtype=DTYPES[precision], device=device), time.perf_counter()
        with torch.no_grad():
            matmul(matrix, matrix)[0, 0].item()
        return time.perf_counter() - started

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for size in (2**power for power in range(8, 14)):
            best = min(seconds(size) for _ in range(3))
            if best > 0.01:
                break
        # Threads that have just woken may share a core for a while.
        deadline = time.perf_counter() + _SECONDS_FOR_TFLOPS
        while threads > 1 and time.perf_counter() < deadline:
            best = min(best, seconds(size))
    finally:
        torch.set_num_threads(before)
    return 2 * size**3 / best / 1e12
