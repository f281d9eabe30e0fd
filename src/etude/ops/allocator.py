"""What glibc does with large blocks of freed memory. Either choice lasts until the process ends."""

import ctypes
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def keep_freed_memory() -> None:
    """For speed: handed back to the system, their pages would be faulted in again at each step."""
    _configure({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1})


def return_freed_memory() -> None:
    """For room: gathered weights come and go between tensors that stay, and leave the heap full of holes."""
    _configure({_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**18, _M_TRIM_THRESHOLD: 2**24})


def _configure(options: dict[int, int]) -> None:
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):  # another C library, such as musl
            mallopt = ctypes.CDLL(None).mallopt
            for option, value in options.items():
                mallopt(option, value)
