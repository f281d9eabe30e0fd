"""Choosing the validation and test data.

A source is seen as its documents laid end to end, measured in characters or tokens. The choice
depends on their lengths, their groups and the split seed, and so not on the tokenizer.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.data.documents import TextPiece, seam_after
from etude.randomness import Stream

SPLITS = ("train", "valid", "test")
RUNS = "runs.npy"  # what `choose_runs` gave, in the cache
_PASSAGES_HELD_OUT = 8  # by default
_SEAM_REACH = 32

Runs = NDArray[np.int64]  # [runs, 2]: where each stretch of one split ends, and that split's index


class SplitText(NamedTuple):
    """Text for one split."""

    split: str
    text: str
    opens: bool  # nothing comes before it in its document, or what does is in another split
    closes: bool  # its document ends here


def group_label(group: str) -> int:
    return int.from_bytes(hashlib.blake2b(group.encode(errors="replace"), digest_size=8).digest())


def choose_runs(
    lengths: NDArray[np.int64],
    groups: NDArray[np.uint64] | None,
    fractions: Mapping[str, float | None],
    seed: int,
) -> Runs:
    """Hold out whole groups, else whole documents, else passages of those too long to spare.

    A fraction of None asks for the default amount. Training always keeps something, so a split
    may come out empty.
    """
    total = int(lengths.sum())
    passage = max(1, min(4 * math.isqrt(total), total // 80))
    if groups is None:
        sizes = _cut_long_documents(lengths, passage, 32 * math.isqrt(total), total)
        labels, unit_of = np.arange(len(sizes), dtype=np.uint64), np.arange(len(sizes))
    else:
        sizes = lengths
        labels, unit_of = np.unique(groups, return_inverse=True)
    unit_sizes = np.bincount(unit_of, weights=sizes)
    free = Stream(seed).fork("split").shuffled(labels)
    split_of = np.zeros(len(labels), dtype=np.int8)
    for split in ("test", "valid"):  # in this order, the test data ignores data.valid
        fraction = fractions[split]
        if amount := _PASSAGES_HELD_OUT * passage if fraction is None else fraction * total:
            # One unit far larger than the others could take most of the data with it.
            affordable = max(2 * amount, min(4 * float(np.median(unit_sizes)), total / 2))
            candidates = free[unit_sizes[free] <= affordable]
            enough = int(np.searchsorted(np.cumsum(unit_sizes[candidates]), amount)) + 1
            split_of[candidates[: min(enough, len(free) - 1)]] = SPLITS.index(split)
            free = free[split_of[free] == 0]
    splits = split_of[unit_of]
    run_ends = np.append(splits[1:] != splits[:-1], True)
    return np.stack([np.cumsum(sizes)[run_ends], splits[run_ends]], axis=1)


def assign(pieces: Iterable[TextPiece], runs: Runs) -> Iterator[SplitText]:
    """Deal the text out to its splits, moving a cut inside a word on to the word's end."""
    ends, run, offset = runs[:, 0].tolist(), 0, 0
    previous: str | None = None  # the split of the text just before, in this document
    for piece in pieces:
        start, size = 0, len(piece.text)
        while start < size:
            while ends[run] <= offset + start:
                run += 1
            stop = ends[run] - offset
            stop = (
                size
                if stop >= size
                else seam_after(piece.text, stop, min(_SEAM_REACH, ends[run + 1] - ends[run]))
            )
            split = SPLITS[runs[run, 1]]
            yield SplitText(split, piece.text[start:stop], split != previous, piece.last and stop == size)
            start, previous = stop, split
        offset += size
        if piece.last:
            previous = None


def _cut_long_documents(
    lengths: NDArray[np.int64], passage: int, longest: int, total: int
) -> NDArray[np.int64]:
    lengths = lengths[lengths > 0]
    parts = np.where(lengths > min(longest, total // 4), np.maximum(lengths // passage, 1), 1)
    sizes = np.repeat(lengths // parts, parts)
    sizes[np.cumsum(parts) - 1] += lengths % parts
    return sizes
