"""Finding the passages of an earlier run's long documents in new ones, such as an edited book."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.data import window_hashes
from etude.data.holdout import TRAIN, Units

OPENING = 200  # the characters or tokens by which a passage is known
_LAST = np.iinfo(np.int64).max


class KnownPassages(NamedTuple):
    """Where earlier passages lie in a source whose documents are laid end to end. None overlaps another."""

    passages: NDArray[np.void]  # as the earlier record has them
    documents: NDArray[np.int64]  # the index of the one that each lies in
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]

    @classmethod
    def find(
        cls,
        blocks: Iterable[NDArray[Any]],
        lengths: NDArray[np.int64],
        new: NDArray[np.int64],
        earlier: NDArray[np.void],
    ) -> "KnownPassages":
        """Search the `new` documents for the `earlier` passages. The text is read only if one could fit."""
        found = [(np.empty(0, np.int64), np.empty(0, np.uint64))]
        earlier = earlier[np.lexsort((earlier["split"], earlier["opening"]))]  # of equal ones, training first
        if len(earlier) and (lengths[new] >= earlier["length"].min()).any():
            found += window_hashes.find(blocks, earlier["opening"], OPENING)
        starts, openings = (np.concatenate(column) for column in zip(*found, strict=True))
        ends = np.cumsum(lengths)
        documents = np.searchsorted(ends, starts, side="right")
        kept = np.isin(documents, new)
        starts, documents = starts[kept], documents[kept]
        passages = earlier[np.searchsorted(earlier["opening"], openings[kept])]
        next_starts = np.append(starts, _LAST)[1:]
        stops = np.minimum.reduce([starts + passages["length"], next_starts, ends[documents]])
        return cls(passages, documents, starts, stops)

    def edited(self, lengths: NDArray[np.int64], earlier: NDArray[np.void]) -> NDArray[np.int64]:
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

    def units(self, lengths: NDArray[np.int64], edited: NDArray[np.int64]) -> Units:
        """Cut the `edited` documents so that known passages keep their sides.

        What lies between them may be an earlier passage whose opening has changed, so it is for training.
        """
        ends, own = np.cumsum(lengths), np.isin(self.documents, edited)
        cuts = np.unique(np.concatenate([self.starts[own], self.stops[own], (ends - lengths)[edited]]))
        cuts = cuts[np.isin(np.searchsorted(ends, cuts, side="right"), edited)]
        documents = np.searchsorted(ends, cuts, side="right")
        sizes = np.minimum(np.append(cuts[1:], _LAST), ends[documents]) - cuts
        splits = np.full(len(cuts), TRAIN, np.int8)
        splits[np.searchsorted(cuts, self.starts[own])] = self.passages["split"][own]
        return Units(np.searchsorted(edited, documents), sizes, splits)

    def trained_within(self, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Whether each of these stretches overlaps a passage that has been trained on."""
        trained = self.passages["split"] == TRAIN
        ended_before = np.searchsorted(self.stops[trained], starts, side="right")
        return np.searchsorted(self.starts[trained], stops) > ended_before
