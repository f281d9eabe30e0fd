"""This process, and what its launcher tells it about its place. This imports nothing heavy."""

import atexit
import gc
import os
import signal
import threading
import time

_PARENT_POLL_SECONDS = 0.2


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def restarted() -> bool:
    """Whether torchrun or SLURM is running the command again, and the user is not."""
    return any(
        os.environ.get(name, "0") != "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    )


def speaks() -> bool:
    """Whether this is the one process of the command that prints its results."""
    return not under_torchrun() or os.environ["RANK"] == "0"


def collect_garbage_rarely() -> None:
    """For a process that is all ours. Scanning PyTorch's objects costs a second at each end of its life."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def die_with_parent(parent: int) -> None:
    """Or a killed launcher would leave its workers holding their devices and the run's lock."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_PARENT_POLL_SECONDS)
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()
