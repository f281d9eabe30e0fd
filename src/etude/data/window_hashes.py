"""Finding passages of a corpus by a rolling hash of their first characters or tokens (Karp and Rabin, 1987).

The corpus comes as blocks of integers, and is read once. Arithmetic is modulo 2⁶⁴.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Positions = NDArray[np.int64]

_BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse
_CHUNK = 2**15  # windows hashed at a time, so that the work stays in the processor's cache
_FILTER_BITS = 20


def hashes_at(blocks: Iterable[NDArray[Any]], positions: Positions, width: int) -> Hashes:
    """Hash the window that begins at each of the sorted positions. One that passes the end gives zero."""
    hashes = np.zeros(len(positions), np.uint64)
    powers, _ = _powers(width)
    for offset, chunk in _chunks(blocks, width):
        first, last = np.searchsorted(positions, (offset, offset + len(chunk) - width + 1))
        windows = np.lib.stride_tricks.sliding_window_view(chunk, width)[positions[first:last] - offset]
        hashes[first:last] = (windows.astype(np.uint64) * powers[:width]).sum(axis=1)
    return hashes


def find(blocks: Iterable[NDArray[Any]], sought: Hashes, width: int) -> Iterator[tuple[Positions, Hashes]]:
    """Yield, in order, where windows with any of these hashes begin, and which hash each has."""
    sought, shift = np.unique(sought), np.uint64(64 - _FILTER_BITS)
    possible = np.zeros(2**_FILTER_BITS, np.bool_)  # rules out most windows sooner than a search would
    possible[sought >> shift] = True
    powers, inverses = _powers(width)
    for offset, chunk in _chunks(blocks, width):
        sums = np.zeros(len(chunk) + 1, np.uint64)
        np.cumsum(chunk.astype(np.uint64) * powers[: len(chunk)], out=sums[1:])
        hashes = (sums[width:] - sums[:-width]) * inverses[: len(chunk) - width + 1]
        starts = np.flatnonzero(possible[(hashes >> shift).view(np.int64)])
        nearest = np.minimum(np.searchsorted(sought, hashes[starts]), len(sought) - 1)
        starts = starts[sought[nearest] == hashes[starts]]
        yield offset + starts, hashes[starts]


def _chunks(blocks: Iterable[NDArray[Any]], width: int) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yield chunks with their offsets. They overlap so that each window lies whole in exactly one."""
    offset, rest = 0, np.empty(0, np.uint32)
    for block in blocks:
        for start in range(0, len(block), _CHUNK):
            rest = np.concatenate([rest, block[start : start + _CHUNK].astype(np.uint32)])
            if (windows := len(rest) - width + 1) > 0:
                yield offset, rest
                offset, rest = offset + windows, rest[windows:]


@cache
def _powers(width: int) -> tuple[Hashes, Hashes]:
    """The base's powers from the first, and its inverse's from the zeroth, as far as a chunk reaches."""
    powers = np.cumprod(np.full(_CHUNK + width, _BASE, np.uint64), dtype=np.uint64)
    inverses = np.cumprod(np.full(_CHUNK + width, pow(_BASE, -1, 2**64), np.uint64), dtype=np.uint64)
    inverses *= np.uint64(_BASE)
    return powers, inverses
