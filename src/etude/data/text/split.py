"""Splitting a corpus so that equal documents share a split, within a run and across the runs that follow it.

`DocumentSplitter` takes the sources in turn. Whatever is on record keeps its split, and `draw_text_splits`
divides the rest, seeing each distinct document once. The result joins the record before the next source is
split. The passages of an earlier run's long documents are also found inside new ones, such as an edited book,
by a rolling hash of their openings (Karp and Rabin, 1987; arithmetic is modulo 2⁶⁴).
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from etude.data.splits import (
    DIVIDED,
    HELD_OUT,
    LEFT_OUT,
    PASSAGE,
    SPLITS,
    TRAIN,
    UNSEEN,
    Fractions,
    Keys,
    Overlap,
    SplitIds,
    SplitRanges,
    SplitRecord,
    SplitUnits,
    can_drop_overlap,
    draw_text_splits,
)

Hashes = NDArray[np.uint64]
Integers = NDArray[np.int64]
Documents = NDArray[np.void]  # of `DOCUMENT`
Passages = NDArray[np.void]  # of `PASSAGE`

_BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse
_CHUNK = 2**15  # windows hashed at a time, so that the work stays in the processor's cache
_FILTER_BITS = 20

_OPENING = 200  # a passage is recognised by this many characters or tokens
_LAST = np.iinfo(np.int64).max

DOCUMENTS = "documents.bin"  # in a survey: a `DOCUMENT` for each document that is not empty
DOCUMENT = np.dtype([("digest", "<u8"), ("length", "<i8"), ("group", "<u8")])
_PHRASE = 64  # this many characters or tokens in a row seldom recur by chance
_PHRASES_SOUGHT = 2000


class SurveyedSource(Protocol):
    """What the splitter needs of a source."""

    @property
    def survey(self) -> Path:
        """The folder whose `DOCUMENTS` file lists the source's documents."""

    def blocks(self) -> Iterator[NDArray[Any]]:
        """Yield its documents end to end, as code points or token ids."""


class CorpusSplit(NamedTuple):
    """The result of splitting a corpus."""

    ranges: list[SplitRanges]  # for each training source
    record: SplitRecord
    copies: Overlap
    repeated: list[float]  # for each training source, the share of its held-out passages that it repeats


@dataclass
class DocumentSplitter:
    """Splits the sources of a corpus, and adds what it draws to its `record`."""

    fractions: Fractions
    seed: int
    group_key: int | None  # tells apart the groups of different columns; None without a column
    record: SplitRecord
    released: Sequence[int]  # the splits whose data on record goes back to training
    by_position: bool  # see `DatasetBuilder.split_by_position`

    def split(
        self, train: Sequence[SurveyedSource], given: Mapping[str, Sequence[SurveyedSource]]
    ) -> CorpusSplit:
        """Split the training sources. `given` has the sources that `data.valid` and `data.test` name."""
        self.record = self.record.release(self.released, _load_keys(()))  # passages, before any is sought
        earlier = self.record.passages
        given_keys = {split: _load_keys(given.get(split, ())) for split in HELD_OUT}
        all_given = np.concatenate(list(given_keys.values()))
        held = {split: [given_keys[split]] for split in HELD_OUT}
        ranges, repeated, left_out = list[SplitRanges](), list[float](), 0
        for source in train:
            documents = _load_documents(source)
            dropped, lengths = np.isin(documents["digest"], all_given), documents["length"]
            if self.by_position or not can_drop_overlap(lengths[dropped].sum(), lengths.sum()):
                dropped[:] = False
            if self.released:
                keys = np.append(documents["digest"][~dropped], self._group_keys(documents)[~dropped])
                self.record = self.record.release(self.released, keys)
            known_passages = len(self.record.passages)
            units = self._split_source(source, documents, dropped, earlier)
            ranges.append(units.ranges())
            newly_cut = len(self.record.passages) > known_passages
            repeated.append(_repeated_share(source, units) if newly_cut else 0.0)
            left_out += int(dropped.sum())
            whole = np.bincount(units.documents)[units.documents] == 1
            for split in HELD_OUT:
                drawn = units.documents[whole & (units.splits == SPLITS.index(split))]
                held[split].append(documents["digest"][drawn])
        trained = {split: self.record.trained_on(np.concatenate(held[split])) for split in HELD_OUT}
        counts = {split: (int(flags.sum()), len(flags)) for split, flags in trained.items()}
        return CorpusSplit(ranges, self.record.with_held_out(given_keys), Overlap(left_out, counts), repeated)

    def _split_source(
        self, source: SurveyedSource, documents: Documents, dropped: NDArray[np.bool_], earlier: Passages
    ) -> SplitUnits:
        """Split one source. The documents that are `dropped`, being in the held-out files, go nowhere."""
        if self.by_position:
            groups = None if self.group_key is None else documents["group"]
            units = draw_text_splits(documents["length"], groups, self.fractions, self.seed)
            self._add_to_record(source, documents, np.arange(len(documents)), units)
            return units
        if self.group_key is None:
            lengths, new = documents["length"], self._unseen(documents, dropped)
            known = KnownPassages.find(source.blocks(), lengths, new, earlier)
            edited = known.edited(lengths, earlier)
            if len(edited):
                self._add_to_record(source, documents, edited, known.units(lengths, edited))
            self._draw_documents(source, documents, np.setdiff1d(new, edited, assume_unique=True), known)
            splits = self.record.lookup(documents["digest"])
        else:
            splits = self._draw_groups(documents, dropped)
        return self._units(documents, np.where(dropped, LEFT_OUT, splits).astype(np.int8))

    def _unseen(self, documents: Documents, dropped: NDArray[np.bool_]) -> Integers:
        """Return the index of the first copy of each document that has no split yet."""
        first = np.sort(np.unique(documents["digest"], return_index=True)[1])
        return first[(self.record.lookup(documents["digest"][first]) == UNSEEN) & ~dropped[first]]

    def _draw_documents(
        self, source: SurveyedSource, documents: Documents, new: Integers, known: "KnownPassages"
    ) -> None:
        if not len(new):
            return
        _, which, copies = np.unique(documents["digest"], return_inverse=True, return_counts=True)
        lengths, total = documents["length"][new], int(documents["length"].sum())
        units = draw_text_splits(lengths, None, self.fractions, self.seed, copies[which[new]], total)
        shifts = _starts(documents["length"])[new] - _starts(lengths)  # from the new documents to all
        starts = _starts(units.sizes) + shifts[units.documents]
        units.splits[known.trained_within(starts, starts + units.sizes)] = TRAIN
        self._add_to_record(source, documents, new, units)

    def _draw_groups(self, documents: Documents, dropped: NDArray[np.bool_]) -> SplitIds:
        """Return each document's split, which is its group's. Groups may share a text, as in later use."""
        keys = self._group_keys(documents)
        # A group that is not on record follows its documents: the earlier run may have had no such column.
        unseen, by_text = self.record.lookup(keys) == UNSEEN, self.record.lookup(documents["digest"])
        follows, text_splits = unseen & (by_text != UNSEEN), np.where(by_text == DIVIDED, TRAIN, by_text)
        self.record = self.record.with_entries(keys[follows], text_splits[follows])
        new = (self.record.lookup(keys) == UNSEEN) & ~dropped
        if new.any():
            lengths, total = documents["length"][new], int(documents["length"].sum())
            units = draw_text_splits(lengths, documents["group"][new], self.fractions, self.seed, total=total)
            self.record = self.record.with_entries(keys[new], units.splits)
        splits = self.record.lookup(keys)
        self.record = self.record.with_entries(documents["digest"][~dropped], splits[~dropped])
        return splits

    def _group_keys(self, documents: Documents) -> Keys:
        return documents["group"] ^ np.uint64(self.group_key or 0)

    def _add_to_record(
        self, source: SurveyedSource, documents: Documents, chosen: Integers, units: SplitUnits
    ) -> None:
        """Put on record the units that were drawn from the `chosen` documents."""
        digests, indices = documents["digest"][chosen], chosen[units.documents]
        parts = np.bincount(units.documents)
        # Copies that were cut by position have each given up other passages, so all of it is trained on.
        _, which, copies = np.unique(digests, return_inverse=True, return_counts=True)
        divided = (parts > 1) & (copies[which] == 1) & (self.record.lookup(digests) == UNSEEN)
        splits = np.where(divided, DIVIDED, np.where(parts > 1, TRAIN, units.splits[np.cumsum(parts) - 1]))
        starts = _starts(units.sizes) - _starts(documents["length"][chosen])[units.documents]
        cut = divided[units.documents]
        passages = np.empty(int(cut.sum()), PASSAGE)
        if cut.any():
            passages["document"], passages["start"] = documents["digest"][indices[cut]], starts[cut]
            passages["length"], passages["split"] = units.sizes[cut], units.splits[cut]
            positions = _starts(documents["length"])[indices[cut]] + starts[cut]
            passages["opening"] = hash_windows(source.blocks(), positions, _OPENING)
        self.record = self.record.with_entries(digests, splits, passages)
        if self.group_key is not None:
            self.record = self.record.with_entries(self._group_keys(documents)[indices], units.splits)

    def _units(self, documents: Documents, splits: SplitIds) -> SplitUnits:
        """Lay out documents whose splits are known, the divided ones as their passages."""
        divided = np.flatnonzero(splits == DIVIDED)
        passages = [self.record.find_passages(digest) for digest in documents["digest"][divided]]
        parts = np.ones(len(documents), np.int64)
        parts[divided] = [len(each) for each in passages]
        indices = np.repeat(np.arange(len(documents)), parts)
        sizes, splits = documents["length"][indices], splits[indices]
        for index, first, own in zip(divided, _starts(parts)[divided], passages, strict=True):
            length = documents["length"][index]  # a copy may have more or fewer spaces around it
            sizes[first : first + len(own)] = np.diff(np.minimum(own["start"], length), append=length)
            splits[first : first + len(own)] = own["split"]
        return SplitUnits(indices[sizes > 0], sizes[sizes > 0], splits[sizes > 0])


def _load_documents(source: SurveyedSource) -> Documents:
    return np.fromfile(source.survey / DOCUMENTS, DOCUMENT)


def _load_keys(sources: Iterable[SurveyedSource]) -> Keys:
    return np.concatenate([np.empty(0, np.uint64), *(_load_documents(each)["digest"] for each in sources)])


def _starts(sizes: Integers) -> Integers:
    return np.cumsum(sizes) - sizes


def _repeated_share(source: SurveyedSource, units: SplitUnits) -> float:
    """Estimate how much of the held-out text the training text has too, from phrases sampled evenly.

    A file of many short texts is one document by default, so its repeats are not seen as equal documents.
    """
    held = np.isin(units.splits, [SPLITS.index(split) for split in HELD_OUT]) & (units.sizes >= _PHRASE)
    if not held.any():
        return 0.0
    room = units.sizes[held] - _PHRASE + 1
    spots = np.arange(0, room.sum(), max(1, room.sum() // _PHRASES_SOUGHT))
    which = np.searchsorted(np.cumsum(room), spots, side="right")
    positions = _starts(units.sizes)[held][which] + spots - _starts(room)[which]
    phrases, ends = hash_windows(source.blocks(), positions, _PHRASE), np.cumsum(units.sizes)
    trained: set[int] = set()
    for starts, hashes in find_windows(source.blocks(), phrases, _PHRASE):
        trained.update(hashes[units.splits[np.searchsorted(ends, starts, side="right")] == TRAIN].tolist())
    return float(np.isin(phrases, np.fromiter(trained, np.uint64)).mean())


class KnownPassages(NamedTuple):
    """Where an earlier run's passages lie in a source that is laid end to end. None overlaps another."""

    passages: Passages  # as the earlier record has them
    documents: Integers  # the document that each lies in
    starts: Integers
    stops: Integers

    @classmethod
    def find(
        cls, blocks: Iterable[NDArray[Any]], lengths: Integers, new: Integers, earlier: Passages
    ) -> "KnownPassages":
        """Search the `new` documents for the `earlier` passages. The text is read only if one could fit."""
        found = [(np.empty(0, np.int64), np.empty(0, np.uint64))]
        earlier = earlier[np.lexsort((earlier["split"], earlier["opening"]))]  # of equal ones, training first
        if len(earlier) and (lengths[new] >= earlier["length"].min()).any():
            found += find_windows(blocks, earlier["opening"], _OPENING)
        starts, openings = (np.concatenate(column) for column in zip(*found, strict=True))
        ends = np.cumsum(lengths)
        documents = np.searchsorted(ends, starts, side="right")
        kept = np.isin(documents, new)
        starts, documents = starts[kept], documents[kept]
        passages = earlier[np.searchsorted(earlier["opening"], openings[kept])]
        next_starts = np.append(starts, _LAST)[1:]
        stops = np.minimum.reduce([starts + passages["length"], next_starts, ends[documents]])
        return cls(passages, documents, starts, stops)

    def edited(self, lengths: Integers, earlier: Passages) -> Integers:
        """Return the documents that are other versions of earlier ones, and do not just share a licence.

        Known passages make up a quarter of such a document, or it has a quarter of the earlier one.
        """
        edited = []
        for document in np.unique(self.documents):
            own = self.documents == document
            origins = np.isin(earlier["document"], self.passages["document"][own])
            known = (self.stops - self.starts)[own].sum()
            if 4 * known >= min(lengths[document], earlier["length"][origins].sum()):
                edited.append(document)
        return np.array(edited, np.int64)

    def units(self, lengths: Integers, edited: Integers) -> SplitUnits:
        """Cut the `edited` documents so that known passages keep their splits.

        What lies between them may be an earlier passage whose opening has changed, so it is for training.
        """
        ends, own = np.cumsum(lengths), np.isin(self.documents, edited)
        cuts = np.unique(np.concatenate([self.starts[own], self.stops[own], (ends - lengths)[edited]]))
        cuts = cuts[np.isin(np.searchsorted(ends, cuts, side="right"), edited)]
        documents = np.searchsorted(ends, cuts, side="right")
        sizes = np.minimum(np.append(cuts[1:], _LAST), ends[documents]) - cuts
        splits = np.full(len(cuts), TRAIN, np.int8)
        splits[np.searchsorted(cuts, self.starts[own])] = self.passages["split"][own]
        return SplitUnits(np.searchsorted(edited, documents), sizes, splits)

    def trained_within(self, starts: Integers, stops: Integers) -> NDArray[np.bool_]:
        """Return whether each of these ranges overlaps a passage that has been trained on."""
        trained = self.passages["split"] == TRAIN
        ended_before = np.searchsorted(self.stops[trained], starts, side="right")
        return np.searchsorted(self.starts[trained], stops) > ended_before


def hash_windows(blocks: Iterable[NDArray[Any]], positions: Integers, width: int) -> Hashes:
    """Hash the `width` values from each of the sorted positions. A window that passes the end gives zero."""
    hashes = np.zeros(len(positions), np.uint64)
    powers, _ = _powers(width)
    for offset, chunk in _chunks(blocks, width):
        first, last = np.searchsorted(positions, (offset, offset + len(chunk) - width + 1))
        windows = np.lib.stride_tricks.sliding_window_view(chunk, width)[positions[first:last] - offset]
        hashes[first:last] = (windows.astype(np.uint64) * powers[:width]).sum(axis=1)
    return hashes


def find_windows(
    blocks: Iterable[NDArray[Any]], sought: Hashes, width: int
) -> Iterator[tuple[Integers, Hashes]]:
    """Read the blocks once, and yield in order the starts and hashes of the windows that are `sought`."""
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
            windows = len(rest) - width + 1
            if windows > 0:
                yield offset, rest
                offset, rest = offset + windows, rest[windows:]


@cache
def _powers(width: int) -> tuple[Hashes, Hashes]:
    """Return the base's powers from the first, and its inverse's from the zeroth, as far as a chunk needs."""
    powers = np.cumprod(np.full(_CHUNK + width, _BASE, np.uint64), dtype=np.uint64)
    inverses = np.cumprod(np.full(_CHUNK + width, pow(_BASE, -1, 2**64), np.uint64), dtype=np.uint64)
    inverses *= np.uint64(_BASE)
    return powers, inverses
