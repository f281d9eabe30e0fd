"""How the processes of a machine share its cores."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from etude.parallel.world import World


@contextmanager
def own_cores(world: World, threads: int | None) -> Iterator[None]:
    """Only processes that may all use the same cores divide them, so a scheduler's binding stands.

    They do not if that would leave a process fewer cores than the `threads` that the user asked for.
    """
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    place = [socket.gethostname(), sorted(allowed)]
    sharing = [rank for rank, other in enumerate(world.from_each(place)) if other == place]
    each = len(allowed) // len(sharing)
    if len(sharing) == 1 or each < (threads or 1):
        yield
        return
    first = sharing.index(world.rank) * each
    _confine(set(sorted(allowed, key=_position)[first : first + each]))
    try:
        yield
    finally:
        _confine(allowed)


@contextmanager
def taking_turns() -> Iterator[None]:
    """Threads started in here do not seize the core of the one that wakes them.

    Gloo's would, and then spin on a lock which that one holds, until the kernel takes the core back.
    """
    changed = False
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            if changed := os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        if sys.platform == "linux" and changed:
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _position(core: int) -> list[int]:
    """So that a process gets both threads of a physical core, and cores of one socket."""
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    with suppress(OSError, ValueError):
        return [*(int((topology / name).read_bytes()) for name in ("physical_package_id", "core_id")), core]
    return [core]


def _confine(cores: set[int]) -> None:
    if sys.platform == "linux":
        for thread in Path("/proc/self/task").glob("*"):
            with suppress(OSError):  # it has just ended
                os.sched_setaffinity(int(thread.name), cores)
