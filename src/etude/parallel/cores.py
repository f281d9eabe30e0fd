"""Giving each process on a machine cores of its own."""

import os
import socket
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


def _position(core: int) -> list[int]:
    """So that a process gets both threads of a physical core, and cores of one socket."""
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    with suppress(OSError, ValueError):
        return [*(int((topology / name).read_text()) for name in ("physical_package_id", "core_id")), core]
    return [core]


def _confine(cores: set[int]) -> None:
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # it has just ended
            os.sched_setaffinity(int(thread.name), cores)
