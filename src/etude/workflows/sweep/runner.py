"""Running a sweep's trials: one after another in this process, or side by side in processes of their own."""

import os
import pickle
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from etude.config.recipes import Recipe, check_code_reachable
from etude.config.schema import Config
from etude.distributed.device import find_device
from etude.distributed.environment import Signals
from etude.distributed.launch import describe_exit, start_child
from etude.errors import ConfigError, EtudeError, ProcessError
from etude.utils.logging import report_progress, silenced
from etude.utils.metrics import MetricLogger
from etude.workflows.train import TrainOptions, count_ranks_to_start, train

_WORKER = "etude.workflows.sweep.worker"
_POLL_SECONDS = 0.05

Outcome = tuple[str, EtudeError | None]  # a trial's name, and the error that ended its run, if any


class TrialJob(NamedTuple):
    """One command of `train`, which takes a trial to its next pause or to its end."""

    name: str
    recipe: Recipe


def run_trial(recipe: Recipe, options: TrainOptions) -> EtudeError | None:
    """Train in silence until the run pauses or finishes, and return any error that a user could act on."""
    try:
        with silenced():
            train(recipe, options)
    except EtudeError as error:
        return error.with_traceback(None)  # whose frames would keep the model in memory
    return None


def choose_runner(config: Config, jobs: int | None, options: TrainOptions) -> "Runner":
    """Return what runs `jobs` trials at a time: by default as many as there are GPUs for, or else one."""
    ranks, on_cuda = count_ranks_to_start(config), find_device(config.train.device).type == "cuda"
    most = torch.cuda.device_count() // ranks if on_cuda else 1
    if jobs is None and most > 1:
        try:
            check_code_reachable(config)
        except ConfigError:  # a function from a notebook runs only in this process
            most = 1
    jobs = jobs or most
    if jobs == 1:
        return SerialRunner(options)
    check_code_reachable(config)
    if on_cuda:  # with more jobs than there is room for, trials share the devices
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        names = visible if all(visible) else list(map(str, range(torch.cuda.device_count())))
        groups = [",".join(names[job % most * ranks :][:ranks]) for job in range(jobs)]
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // jobs))}
    slots = [threads | ({"CUDA_VISIBLE_DEVICES": groups[job]} if on_cuda else {}) for job in range(jobs)]
    return ParallelRunner(slots, options.signals)


class SerialRunner:
    """Runs trials one at a time in this process, which spares each the start of a new one."""

    jobs = 1

    def __init__(self, options: TrainOptions) -> None:
        self._options = options

    def run(self, jobs: Sequence[TrialJob]) -> Generator[Outcome, None, None]:
        """Run each job, and yield the outcomes."""
        for job in jobs:
            self._options.signals.raise_if_received()
            yield job.name, run_trial(job.recipe, replace(self._options, display=_Progress(job.name)))


class _Progress(MetricLogger):
    """Shows a trial's steps as the sweep's progress, although the trial itself is silenced."""

    def __init__(self, name: str) -> None:
        self._name, self._steps, self._sweep_scope = name, 0, copy_context()

    def start(self, step: int, steps: int) -> None:
        self._steps = steps

    def log_step(self, step: int, metrics: Mapping[str, float], tokens: int) -> None:
        self._sweep_scope.run(report_progress, f"Training {self._name}", step, self._steps)


class _Worker(NamedTuple):
    name: str
    process: "subprocess.Popen[bytes]"
    exchange: Path  # the file that holds its recipe, and at its end the outcome


class ParallelRunner:
    """Runs a trial in each slot, which is the environment that gives a process its devices and threads."""

    def __init__(self, slots: list[dict[str, str]], signals: Signals) -> None:
        self._slots, self._signals, self.jobs = slots, signals, len(slots)

    def run(self, jobs: Sequence[TrialJob]) -> Generator[Outcome, None, None]:
        """Run each job, and yield the outcomes as they come. At a signal, every trial saves."""
        waiting, workers = deque(jobs), dict[int, _Worker]()
        with tempfile.TemporaryDirectory(prefix="etude-") as folder:
            try:
                while waiting or workers:
                    self._signals.raise_if_received()
                    for slot in range(self.jobs):
                        if slot in workers and workers[slot].process.poll() is not None:
                            yield _read_outcome(workers.pop(slot))
                        if slot not in workers and waiting:
                            workers[slot] = self._start(slot, waiting.popleft(), Path(folder))
                    report_progress("Training", len(jobs) - len(waiting) - len(workers), len(jobs))
                    time.sleep(_POLL_SECONDS)
            finally:
                _pause_all([worker.process for worker in workers.values()])

    def _start(self, slot: int, job: TrialJob, folder: Path) -> _Worker:
        exchange = folder / job.name
        exchange.write_bytes(pickle.dumps((job.recipe, self._signals.minutes)))
        return _Worker(job.name, start_child(_WORKER, str(exchange), self._slots[slot]), exchange)


def _read_outcome(worker: _Worker) -> Outcome:
    if worker.process.returncode:
        return worker.name, ProcessError(f"The process of {worker.name} {describe_exit(worker.process)}.")
    return worker.name, pickle.loads(worker.exchange.read_bytes())  # which this process's own child wrote


def _pause_all(processes: "list[subprocess.Popen[bytes]]") -> None:
    """Ask the workers to save, and wait for that. A second Ctrl-C does not wait."""
    try:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()
    finally:
        for process in processes:
            process.kill()


Runner = SerialRunner | ParallelRunner
