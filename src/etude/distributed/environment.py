"""This process, and what torchrun or SLURM tells it about itself. This imports nothing heavy."""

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

THIS_PROCESS = f"process {os.urandom(8).hex()}"
_PARENT_POLL_SECONDS = 0.2


def under_torchrun() -> bool:
    """Return whether torchrun, or a launcher that sets the same variables, started this process."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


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
