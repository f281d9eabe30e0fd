"""The record of a split: on which side each document, row and group fell, by a digest of its content.

A run stores its record. The run itself, when it resumes, and any run that goes on from its weights look
their data up in it, and draw a split only for what it does not list. So held-out data stays held out, and
data that was trained on is never held out, however files are added, removed or reordered.

Held-out documents and rows that the training data has too: which to leave out, and what to say of them.

Choosing the validation and test rows. The choice depends on what rows say, not on their order.

Drawing the validation and test data from documents.

A source is seen as its documents laid end to end, measured in characters or tokens. The draw
depends on their lengths, their groups and the split seed, and so not on the tokenizer.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from etude.data.text.documents import TextPiece, find_seam
from etude.utils.files import file_digest
from etude.utils.logging import logger
from etude.utils.rng import Stream

SPLITS = ("train", "valid", "test")
TRAIN, VALID, TEST = range(len(SPLITS))
# Beside those indices: a document whose passages are on several sides; one that is in no split, because
# the held-out files have it too; and one for which nothing has been drawn yet.
DIVIDED, LEFT_OUT, UNSEEN = 3, 4, 5
_PASSAGES_HELD_OUT = 8  # by default
_SEAM_REACH = 32

SplitRanges = NDArray[np.int64]  # [runs, 2]: where each stretch of one split ends, and that split's index
Fractions = Mapping[str, float | None]  # to hold out for `valid` and `test`; None is the default amount


class SplitUnits(NamedTuple):
    """Documents laid end to end, each whole or as several passages."""

    documents: NDArray[np.int64]  # the index of the one that each unit belongs to
    sizes: NDArray[np.int64]
    splits: NDArray[np.int8]

    def runs(self) -> SplitRanges:
        ends = np.append(self.splits[1:] != self.splits[:-1], True)
        return np.stack([np.cumsum(self.sizes)[ends], self.splits[ends]], axis=1)


class SplitText(NamedTuple):
    """Text for one split."""

    split: str
    text: str
    opens: bool  # nothing comes before it in its document, or what does is in another split
    closes: bool  # its document ends here


def hash_group(group: str) -> int:
    return int.from_bytes(hashlib.blake2b(group.encode(errors="replace"), digest_size=8).digest())


def runs_digest(runs: SplitRanges) -> str:
    return hashlib.sha256(runs.astype("<i8").tobytes()).hexdigest()


def draw_text_splits(
    lengths: NDArray[np.int64],
    groups: NDArray[np.uint64] | None,
    fractions: Fractions,
    seed: int,
    copies: NDArray[np.int64] | None = None,
    total: int | None = None,
) -> SplitUnits:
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
    return SplitUnits(documents, sizes, split_of[unit_of])


def assign_splits(pieces: Iterable[TextPiece], runs: SplitRanges) -> Iterator[SplitText]:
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
                else find_seam(piece.text, stop, min(_SEAM_REACH, ends[run + 1] - ends[run]))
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


Keys = NDArray[np.uint64]
SplitIds = NDArray[np.int8]  # indices into `SPLITS`, or the other codes of `holdout.py`

# A part of a long document. `opening` hashes its first characters or tokens, to find it in an edited copy.
PASSAGE = np.dtype(
    [("document", "<u8"), ("start", "<i8"), ("length", "<i8"), ("opening", "<u8"), ("split", "i1")]
)
_PASSAGE_FIELDS = PASSAGE.names or ()


@dataclass(frozen=True)
class SplitRecord:
    keys: Keys = field(default_factory=lambda: np.empty(0, np.uint64))  # sorted, each once
    splits: SplitIds = field(default_factory=lambda: np.empty(0, np.int8))
    # Of the documents that are `DIVIDED`, sorted by document and start.
    passages: NDArray[np.void] = field(default_factory=lambda: np.empty(0, PASSAGE))

    def lookup(self, keys: Keys) -> SplitIds:
        """Look up each key. One that is not on record gives `UNSEEN`."""
        if not len(self.keys):
            return np.full(len(keys), UNSEEN, np.int8)
        places = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return np.where(self.keys[places] == keys, self.splits[places], UNSEEN).astype(np.int8)

    def find_passages(self, document: int) -> NDArray[np.void]:
        documents, key = self.passages["document"], np.uint64(document)
        return self.passages[np.searchsorted(documents, key) : np.searchsorted(documents, key, side="right")]

    def with_entries(
        self, keys: Keys, splits: SplitIds, passages: NDArray[np.void] | None = None
    ) -> "SplitRecord":
        """Return a record with these too. A key that has been on several sides counts as trained on."""
        keys, splits = np.concatenate([self.keys, keys]), np.concatenate([self.splits, splits])
        order = np.lexsort((splits, keys))  # `TRAIN` is the lowest code
        keys, first = np.unique(keys[order], return_index=True)
        joined = self.passages if passages is None else np.concatenate([self.passages, passages])
        joined = joined[np.lexsort((joined["start"], joined["document"]))]
        return SplitRecord(keys, splits[order[first]].astype(np.int8), joined)

    def release(self, released: Collection[int], keys: Keys) -> "SplitRecord":
        """Return the record of a run that gives up these splits, and so trains on their share of `keys`."""
        passages = self.passages.copy()
        passages["split"][np.isin(passages["split"], list(released))] = TRAIN
        trained = np.isin(self.splits, list(released)) & np.isin(self.keys, keys)
        return replace(self, splits=np.where(trained, TRAIN, self.splits).astype(np.int8), passages=passages)

    def only(self, splits: Collection[int]) -> "SplitRecord":
        """Return a record of these splits alone, so that everything else is drawn again."""
        kept = np.isin(self.splits, list(splits))
        return SplitRecord(self.keys[kept], self.splits[kept])

    def with_held_out(self, given: Mapping[str, Keys]) -> "SplitRecord":
        """Return a record with the contents of the held-out files too, so that later runs keep them out."""
        record = self
        for split, keys in given.items():
            new = keys[record.lookup(keys) == UNSEEN]
            record = record.with_entries(new, np.full(len(new), SPLITS.index(split), np.int8))
        return record

    def trained_on(self, keys: Keys) -> NDArray[np.bool_]:
        """Whether all or part of each has been training data."""
        return np.isin(self.lookup(keys), (TRAIN, DIVIDED))

    def to_bytes(self) -> bytes:
        columns = {f"passages.{name}": self.passages[name].copy() for name in _PASSAGE_FIELDS}
        return safetensors.numpy.save({"keys": self.keys, "splits": self.splits, **columns})


class SplitFile(NamedTuple):
    """A record on disk. It has an entry for each document, so it is read only when a split is drawn."""

    path: Path
    digest: str

    @classmethod
    def at(cls, path: Path) -> "SplitFile":
        return cls(path, file_digest(path))

    def read(self) -> SplitRecord:
        columns = safetensors.numpy.load_file(self.path)
        passages = np.empty(len(columns["passages.split"]), PASSAGE)
        for name in _PASSAGE_FIELDS:
            passages[name] = columns[f"passages.{name}"]
        return SplitRecord(columns["keys"], columns["splits"], passages)


HELD_OUT = {"valid": "validation", "test": "test"}


def can_drop_overlap(copies: float, total: float) -> bool:
    """Whether a training source gives up its copies of what the held-out files have.

    If they are most of it, the user means to score the training data, and would be left with little else.
    """
    return 2 * copies <= total


class Overlap(NamedTuple):
    left_out: int  # of training
    trained_on: dict[str, tuple[int, int]]  # by split: how many of its own have been trained on, of how many

    def warn(self, things: str, examples: dict[str, str] | None = None) -> None:
        """`things` is the plural of what was counted. `examples` has the place of one in each split."""
        if self.left_out:
            logger.warning(
                f"{self.left_out:,} training {things} are held-out data too, and are not trained on"
            )
        for split, (repeats, total) in self.trained_on.items():
            if repeats:
                example = f", such as {examples[split]}" if examples else ""
                logger.warning(
                    f"{repeats:,} of {total:,} {HELD_OUT[split]} {things} also occur in the training data"
                    f"{example}, so the scores will flatter the model"
                )


_DEFAULT_SHARE = 0.1
_MOST_BY_DEFAULT = 5000


def draw_row_splits(
    groups: Sequence[str], strata: Sequence[Hashable], fractions: Fractions, seed: int, total: int
) -> list[str]:
    """The split of each row. A group stays whole, and each stratum gives up the same share of itself.

    A stratum always keeps something for training, so a split may come out empty. `total` counts these rows
    and those that have their sides already.
    """
    members: dict[str, list[int]] = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    units = list(members.values())
    labels = np.array(list(map(hash_group, members)), dtype=np.uint64)
    by_stratum: dict[str, list[list[int]]] = defaultdict(list)
    for at in Stream(seed).fork("split").shuffled(labels):
        by_stratum[min(repr(strata[index]) for index in units[at])].append(units[at])
    sizes = {stratum: sum(map(len, free)) for stratum, free in by_stratum.items()}
    splits, usual = ["train"] * len(groups), median(map(len, units))
    for split in ("test", "valid"):  # in this order, the test data ignores data.valid
        fraction = fractions[split]
        fraction = min(_DEFAULT_SHARE, _MOST_BY_DEFAULT / total) if fraction is None else fraction
        owed, taken = 0.0, 0
        for stratum in sorted(by_stratum, key=lambda stratum: (sizes[stratum], stratum)):
            free = by_stratum[stratum]
            owed += fraction * sizes[stratum]  # what rounding spares one stratum, the next makes up
            passed: list[list[int]] = []
            while free and len(free) + len(passed) > 1 and taken < math.floor(owed + 0.5):
                # One group far larger than the others could take most of the data with it.
                if len(unit := free.pop()) > max(2 * (owed - taken), min(2 * usual, len(groups) / 2)):
                    passed.append(unit)
                    continue
                for index in unit:
                    splits[index] = split
                taken += len(unit)
            free += passed
            owed = min(owed, taken + 1.0)
    return splits
