"""Drawing the validation and test data from documents.

A source is seen as its documents laid end to end, measured in characters or tokens. The draw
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
TRAIN, VALID, TEST = range(len(SPLITS))
# Beside those indices: a document whose passages are on several sides; one that is in no split, because
# the held-out files have it too; and one for which nothing has been drawn yet.
DIVIDED, LEFT_OUT, UNSEEN = 3, 4, 5
_PASSAGES_HELD_OUT = 8  # by default
_SEAM_REACH = 32

Runs = NDArray[np.int64]  # [runs, 2]: where each stretch of one split ends, and that split's index
Fractions = Mapping[str, float | None]  # to hold out for `valid` and `test`; None is the default amount


class Units(NamedTuple):
    """Documents laid end to end, each whole or as several passages."""

    documents: NDArray[np.int64]  # the index of the one that each unit belongs to
    sizes: NDArray[np.int64]
    splits: NDArray[np.int8]

    def runs(self) -> Runs:
        ends = np.append(self.splits[1:] != self.splits[:-1], True)
        return np.stack([np.cumsum(self.sizes)[ends], self.splits[ends]], axis=1)


class SplitText(NamedTuple):
    """Text for one split."""

    split: str
    text: str
    opens: bool  # nothing comes before it in its document, or what does is in another split
    closes: bool  # its document ends here


def group_label(group: str) -> int:
    return int.from_bytes(hashlib.blake2b(group.encode(errors="replace"), digest_size=8).digest())


def runs_digest(runs: Runs) -> str:
    return hashlib.sha256(runs.astype("<i8").tobytes()).hexdigest()


def draw_units(
    lengths: NDArray[np.int64],
    groups: NDArray[np.uint64] | None,
    fractions: Fractions,
    seed: int,
    copies: NDArray[np.int64] | None = None,
    total: int | None = None,
) -> Units:
    """Hold out whole groups, else whole documents, else passages of those too long to spare.

    A document weighs as much as all of its `copies`. Where these documents are only the new part of a
    source, `total` is the length of the whole. Training always keeps something, so a split may come out
    empty.
    """
    total = total or int(lengths.sum())
    passage = max(1, min(4 * math.isqrt(total), total // 80))
    if groups is None:
        documents, sizes = _cut_long_documents(lengths, passage, min(32 * math.isqrt(total), total // 4))
        labels, unit_of = np.arange(len(sizes), dtype=np.uint64), np.arange(len(sizes))
    else:
        documents, sizes = np.arange(len(lengths)), lengths
        labels, unit_of = np.unique(groups, return_inverse=True)
    unit_sizes = np.bincount(unit_of, weights=sizes if copies is None else sizes * copies[documents])
    weight = int(unit_sizes.sum())
    free = Stream(seed).fork("split").shuffled(labels)
    split_of = np.zeros(len(labels), dtype=np.int8)
    for split in ("test", "valid"):  # in this order, the test data ignores data.valid
        fraction = fractions[split]
        if amount := _PASSAGES_HELD_OUT * passage * weight / total if fraction is None else fraction * weight:
            # One unit far larger than the others could take most of the data with it.
            affordable = max(2 * amount, min(4 * float(np.median(unit_sizes)), weight / 2))
            candidates = free[unit_sizes[free] <= affordable]
            enough = int(np.searchsorted(np.cumsum(unit_sizes[candidates]), amount)) + 1
            split_of[candidates[: min(enough, len(free) - 1)]] = SPLITS.index(split)
            free = free[split_of[free] == TRAIN]
    return Units(documents, sizes, split_of[unit_of])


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
            split = None if runs[run, 1] == LEFT_OUT else SPLITS[runs[run, 1]]
            if split:
                yield SplitText(split, piece.text[start:stop], split != previous, piece.last and stop == size)
            start, previous = stop, split
        offset += size
        if piece.last:
            previous = None


def _cut_long_documents(
    lengths: NDArray[np.int64], passage: int, longest: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return each piece's document and size. No length may be zero."""
    parts = np.where(lengths > longest, np.maximum(lengths // passage, 1), 1)
    sizes = np.repeat(lengths // parts, parts)
    sizes[np.cumsum(parts) - 1] += lengths % parts
    return np.repeat(np.arange(len(lengths)), parts), sizes
