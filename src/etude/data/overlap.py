"""Finding held-out documents that the training text has too, from digests on disk and in bounded memory."""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.data.documents import TextPiece
from etude.data.holdout import RUNS, SPLITS

DIGESTS = "documents.bin"
HELD_OUT = {"valid": "validation", "test": "test"}
_RECORD = np.dtype([("digest", "<u8"), ("length", "<i8")])
_READ_AT_ONCE = 2**20
_SOUGHT_AT_ONCE = 2**22

Digests = NDArray[np.uint64]
Flags = NDArray[np.bool_]


class Survey(NamedTuple):
    folder: Path
    given_as: str  # the split whose key names the source


class DigestWriter:
    """A document's digest ignores the spaces around it, and where it was cut into pieces."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._hash, self._length = file, hashlib.blake2b(digest_size=8), 0

    def add(self, piece: TextPiece) -> None:
        text = piece.text if self._length else piece.text.lstrip()
        self._hash.update((text.rstrip() if piece.last else text).encode())
        self._length += len(piece.text)
        if piece.last and self._length:
            self._file.write(self._hash.digest() + struct.pack("<q", self._length))
            self._hash, self._length = hashlib.blake2b(digest_size=8), 0


def count_repeats(surveys: Sequence[Survey], split: str) -> tuple[int, int]:
    """How many documents of `split` are among those for training too, and how many it has."""
    repeats = total = 0
    for sought, divided in _batches(surveys, split):
        distinct, which = np.unique(sought, return_inverse=True)
        trained = np.zeros(len(distinct), dtype=np.int64)
        for digests, _ in _documents(surveys, "train"):
            digests = np.sort(digests)  # searching is several times quicker in order
            places = np.minimum(np.searchsorted(distinct, digests), len(distinct) - 1)
            trained += np.bincount(places[distinct[places] == digests], minlength=len(distinct))
        # A long document that only gave up passages is on both sides without being a repeat.
        repeats += int((trained[which] > divided).sum())
        total += len(sought)
    return repeats, total


def overlap_warning(split: str, repeats: int, total: int, things: str, example: str = "") -> str:
    return (
        f"{repeats:,} of {total:,} {HELD_OUT[split]} {things} also occur in the training data"
        + f", such as {example}" * bool(example)
        + ", so the scores will flatter the model"
    )


def _batches(surveys: Sequence[Survey], split: str) -> Iterator[tuple[Digests, Flags]]:
    held: list[tuple[Digests, Flags]] = []
    for part in chain(_documents(surveys, split), [None]):
        held += [part] if part and len(part[0]) else []
        if held and (part is None or sum(len(own) for own, _ in held) >= _SOUGHT_AT_ONCE):
            yield np.concatenate([own for own, _ in held]), np.concatenate([own for _, own in held])
            held = []


def _documents(surveys: Sequence[Survey], split: str) -> Iterator[tuple[Digests, Flags]]:
    """Those with any text in `split`, and whether each has some in training."""
    for folder, given_as in surveys:
        if given_as not in ("train", split):
            continue
        runs, offset = np.load(folder / RUNS), 0
        splits = runs[:, 1] if given_as == "train" else np.full(len(runs), SPLITS.index(split))
        counts = [np.append(0, np.cumsum(splits == SPLITS.index(own))) for own in (split, "train")]
        with (folder / DIGESTS).open("rb") as file:
            while counts[0][-1] and len(records := np.fromfile(file, _RECORD, _READ_AT_ONCE)):
                ends = offset + np.cumsum(records["length"])
                first = np.searchsorted(runs[:, 0], ends - records["length"], side="right")
                last = np.searchsorted(runs[:, 0], ends)
                inside, trained = (own[last + 1] > own[first] for own in counts)
                yield records["digest"][inside], trained[inside]
                offset = int(ends[-1])
