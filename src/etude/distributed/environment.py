"""This process: what torchrun or SLURM tells it about itself, and the signals that ask it to pause.

Signal handlers only set a flag, and the trainer acts on it between steps. This imports nothing heavy.
"""

import atexit
import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from enum import Enum
from types import FrameType
from typing import Any

from etude.errors import PausedEarly

THIS_PROCESS = f"process {os.urandom(8).hex()}"
_PARENT_POLL_SECONDS = 0.2
_PAUSING_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGBREAK")  # those of them that the system has


def under_torchrun() -> bool:
    """Return whether torchrun, or a launcher that sets the same variables, started this process."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def count_local_ranks(processes: int) -> int:
    """Return how many of a command's ranks are on this machine. Only torchrun spreads them over several."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if under_torchrun() else processes


def find_launchers() -> list[str]:
    """Return names for the torchrun and the SLURM job that started this process, and may restart it."""
    names = []
    if errors := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # .../RANDOM/attempt_N/RANK/error.json
        names.append(f"torchrun {socket.gethostname()} {os.getppid()} {errors.rpartition('attempt_')[0]}")
    if job := os.environ.get("SLURM_JOB_ID"):
        names.append(f"slurm {job}")
    return names


def is_restart(first_launchers: Collection[str], present_launchers: Collection[str]) -> bool:
    """Return whether a launcher, and not the user, is repeating the command that began a run.

    torchrun's own count is no guide: it stays 0 on a machine that restarts because another did.
    """
    requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    same = set(first_launchers) & set(present_launchers)
    return THIS_PROCESS not in same and any(requeued or name.startswith("torchrun") for name in same)


def is_rank_zero() -> bool:
    """Return whether this is the one process of the command that prints its results."""
    return not under_torchrun() or os.environ["RANK"] == "0"


def collect_garbage_rarely() -> None:
    """Save the second at each end of a process that scanning PyTorch's objects costs. Not for a library."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def die_with_parent(parent: int) -> None:
    """Exit when the parent does, so that no orphaned worker keeps its device or the run's lock."""

    def watch() -> None:
        _wait_for_end_of(parent)
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def _wait_for_end_of(parent: int) -> None:
    if sys.platform == "win32":  # an orphan keeps its parent's id, and a venv puts a process between them
        import psutil

        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
    else:
        while os.getppid() == parent:
            time.sleep(_PARENT_POLL_SECONDS)


class Pause(Enum):
    """Why a run paused, the most urgent first."""

    INTERRUPT = "interrupt"
    SIGNAL = "signal"
    TIME_LIMIT = "max_minutes"
    STOP_AT = "stop_at"


class Signals:
    """A context manager that catches signals, and keeps the most urgent reason to pause in `received`."""

    def __init__(self, minutes_before: float = 0.0) -> None:
        """A process that a command starts later is told how many `minutes_before` it that began."""
        self.received: Pause | None = None
        self._started = time.monotonic() - 60 * minutes_before
        self._previous: dict[int, Any] = {}

    @property
    def minutes(self) -> float:
        """The minutes since the command began, for `train.max_minutes`."""
        return (time.monotonic() - self._started) / 60

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            for name in _PAUSING_SIGNALS:
                if number := getattr(signal, name, None):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def raise_if_received(self) -> None:
        """Stop the preparation of a run, which has nothing to save, if a signal has come."""
        if self.received:
            raise PausedEarly(self.received.value)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # torchrun passes on a Ctrl-C that its workers may already have had from the terminal.
        if number == signal.SIGINT and self.received is Pause.INTERRUPT and "RANK" not in os.environ:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        self.received = Pause.INTERRUPT if number == signal.SIGINT else self.received or Pause.SIGNAL
