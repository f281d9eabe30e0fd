"""Holding all the rows of some files in memory, as labelled tasks do, without running out of it."""

import math
import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from etude.data.rows import Row

_SECONDS_BETWEEN_CHECKS = 0.05


def hold_rows(rows: Iterable[Row]) -> list[Row]:
    """List the rows, or refuse the one at which they have taken half of the memory that was free.

    The other half is for what is made of them: their records, tokens and batches.
    """
    process = psutil.Process()
    room, start = free_host_memory() / 2, process.memory_info().rss
    held, next_check = [], 0.0
    for row in rows:
        held.append(row)
        if time.monotonic() >= next_check:
            if process.memory_info().rss - start > room:
                raise row.error(
                    f"the rows so far take {room / 1e9:.1f} GB, which is half of the free memory, and all of "
                    "them have to be held. Use fewer rows, or a machine with more memory"
                )
            next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
    return held


def free_host_memory(sharing: int = 1) -> float:
    """The bytes that this process may still take, under the machine's, its container's and its own limit.

    `sharing` processes divide the first two.
    """
    group, process = "/sys/fs/cgroup/memory", psutil.Process()
    of_group = _number(f"{group}.max", "", math.inf) - _number(f"{group}.stat", "anon ", 0)
    limit = process.rlimit(psutil.RLIMIT_AS)[0] if sys.platform == "linux" else 0
    of_process = limit - process.memory_info().vms if limit > 0 else math.inf
    return min(psutil.virtual_memory().available / sharing, of_group / sharing, of_process)


def _number(path: str, label: str, otherwise: float) -> float:
    with suppress(OSError):
        if found := re.search(rf"(?m)^{label}\s*(\d+)", Path(path).read_text(encoding="ascii")):
            return int(found[1])
    return otherwise
