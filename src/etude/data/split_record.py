"""The record of a split: on which side each document, row and group fell, by a digest of its content.

A run stores its record. The run itself, when it resumes, and any run that goes on from its weights look
their data up in it, and draw a split only for what it does not list. So held-out data stays held out, and
data that was trained on is never held out, however files are added, removed or reordered.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from etude.data.holdout import DIVIDED, SPLITS, TRAIN, UNSEEN
from etude.digests import file_digest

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

    def splits_of(self, keys: Keys) -> SplitIds:
        """Look up each key. One that is not on record gives `UNSEEN`."""
        if not len(self.keys):
            return np.full(len(keys), UNSEEN, np.int8)
        places = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return np.where(self.keys[places] == keys, self.splits[places], UNSEEN).astype(np.int8)

    def passages_of(self, document: int) -> NDArray[np.void]:
        documents, key = self.passages["document"], np.uint64(document)
        return self.passages[np.searchsorted(documents, key) : np.searchsorted(documents, key, side="right")]

    def adding(self, keys: Keys, splits: SplitIds, passages: NDArray[np.void] | None = None) -> "SplitRecord":
        """Return a record with these too. A key that has been on several sides counts as trained on."""
        keys, splits = np.concatenate([self.keys, keys]), np.concatenate([self.splits, splits])
        order = np.lexsort((splits, keys))  # `TRAIN` is the lowest code
        keys, first = np.unique(keys[order], return_index=True)
        joined = self.passages if passages is None else np.concatenate([self.passages, passages])
        joined = joined[np.lexsort((joined["start"], joined["document"]))]
        return SplitRecord(keys, splits[order[first]].astype(np.int8), joined)

    def training_on(self, released: Collection[int], keys: Keys) -> "SplitRecord":
        """Return the record of a run that gives up these splits, and so trains on their share of `keys`."""
        passages = self.passages.copy()
        passages["split"][np.isin(passages["split"], list(released))] = TRAIN
        trained = np.isin(self.splits, list(released)) & np.isin(self.keys, keys)
        return replace(self, splits=np.where(trained, TRAIN, self.splits).astype(np.int8), passages=passages)

    def only(self, splits: Collection[int]) -> "SplitRecord":
        """Return a record of these splits alone, so that everything else is drawn again."""
        kept = np.isin(self.splits, list(splits))
        return SplitRecord(self.keys[kept], self.splits[kept])

    def holding_out(self, given: Mapping[str, Keys]) -> "SplitRecord":
        """Return a record with the contents of the held-out files too, so that later runs keep them out."""
        record = self
        for split, keys in given.items():
            new = keys[record.splits_of(keys) == UNSEEN]
            record = record.adding(new, np.full(len(new), SPLITS.index(split), np.int8))
        return record

    def trained_on(self, keys: Keys) -> NDArray[np.bool_]:
        """Whether all or part of each has been training data."""
        return np.isin(self.splits_of(keys), (TRAIN, DIVIDED))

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
