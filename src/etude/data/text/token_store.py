"""Token stores in Megatron's indexed format: raw ids in `PREFIX.bin`, and `PREFIX.idx` to find them.

Stretches of token stores, read as one long sequence.
"""

import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.errors import DataError

Ids = NDArray[np.int64]

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LONGEST_SEQUENCE = 2**31 - 1
_SCAN = 2**22  # elements checked at a time


def store_files(prefix: Path) -> tuple[Path, Path]:
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


class StoreWriter:
    """Writes one sequence a document, or several where int32 cannot hold its length."""

    def __init__(self, prefix: Path, vocab_size: int) -> None:
        data_path, self._index_path = store_files(prefix)
        self._code = 8 if vocab_size < 65500 else 4  # Megatron's own threshold
        self._data = data_path.open("wb")
        self._lengths = array("i")
        self._documents = array("q", [0])
        self._open_tokens = 0

    def extend(self, ids: Sequence[int]) -> None:
        self._data.write(np.asarray(ids, dtype=_DTYPES[self._code]).tobytes())
        self._open_tokens += len(ids)

    def end_document(self) -> None:
        if not self._open_tokens:
            return
        while self._open_tokens:
            self._lengths.append(min(self._open_tokens, _LONGEST_SEQUENCE))
            self._open_tokens -= self._lengths[-1]
        self._documents.append(len(self._lengths))

    def __enter__(self) -> "StoreWriter":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._data.close()
        if error is not None:
            return
        self.end_document()
        lengths = np.asarray(self._lengths, dtype="<i4")
        offsets = (np.cumsum(lengths, dtype=np.int64) - lengths) * np.dtype(_DTYPES[self._code]).itemsize
        with self._index_path.open("wb") as index:
            index.write(_HEADER.pack(_MAGIC, _VERSION, self._code, len(lengths), len(self._documents)))
            for table in (lengths, offsets.astype("<i8"), np.asarray(self._documents, dtype="<i8")):
                index.write(table.tobytes())


class TokenStore:
    """A store mapped into memory. Opening one reads no token, however large it is."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        data_path, index_path = store_files(prefix)
        index, data = _map(index_path), _map(data_path)
        if len(index) < _HEADER.size or bytes(index[:9]) != _MAGIC:
            raise self._damaged("it is not a Megatron index in the mmap format")
        _, version, code, sequences, documents = _HEADER.unpack(bytes(index[: _HEADER.size]))
        if version != _VERSION:
            raise self._damaged(f"it has version {version}, and only version {_VERSION} is known")
        if code not in _DTYPES:
            raise self._damaged(f"its dtype code {code} is not an integer type")
        ends = [
            _HEADER.size + size for size in (4 * sequences, 12 * sequences, 12 * sequences + 8 * documents)
        ]
        if documents < 1 or len(index) not in (ends[2], ends[2] + sequences):  # modes may follow
            raise self._damaged("its size disagrees with its header")
        self._lengths = index[_HEADER.size : ends[0]].view("<i4")
        self._offsets = index[ends[0] : ends[1]].view("<i8")
        self._first_sequences = index[ends[1] : ends[2]].view("<i8")
        self._width = np.dtype(_DTYPES[code]).itemsize
        size = int(self._offsets[-1]) + int(self._lengths[-1]) * self._width if sequences else 0
        if size != len(data) or size % self._width:
            raise self._damaged(f"it describes {size:,} bytes, but {data_path.name} has {len(data):,}")
        self.tokens = data.view(_DTYPES[code])
        self.documents = documents - 1

    def __len__(self) -> int:
        return len(self.tokens)

    def document_start(self, document: int) -> int:
        sequence = self._first_sequences[document]
        return int(self._offsets[sequence]) // self._width if sequence < len(self._offsets) else len(self)

    def document_at(self, position: int) -> int:
        # np.searchsorted would copy the whole index, which the format leaves unaligned.
        return bisect_right(range(self.documents), position, key=self.document_start) - 1

    def starts_between(self, start: int, stop: int) -> Iterator[int]:
        document = self.document_at(start - 1) + 1
        while document < self.documents and (position := self.document_start(document)) < stop:
            yield position
            document += 1

    def document_lengths(self) -> Ids:
        return np.diff(np.append(self._offsets // self._width, len(self))[self._first_sequences])

    def verify(self) -> int:
        """Read everything, check that it is consistent, and return the largest id."""
        expected = 0
        for start in range(0, len(self._lengths), _SCAN):
            sizes = self._lengths[start : start + _SCAN].astype(np.int64) * self._width
            ends = expected + np.cumsum(sizes)
            if sizes.min() < 0 or not np.array_equal(self._offsets[start : start + _SCAN], ends - sizes):
                raise self._damaged("its offsets disagree with its lengths")
            expected = int(ends[-1])
        first = self._first_sequences
        if first[0] != 0 or first[-1] != len(self._lengths) or (first[1:] < first[:-1]).any():
            raise self._damaged("its documents do not cover its sequences in order")
        largest = 0
        for start in range(0, len(self), _SCAN):
            block = self.tokens[start : start + _SCAN]
            if block.min() < 0:
                raise self._damaged("its data holds a negative token id")
            largest = max(largest, int(block.max()))
        return largest

    def _damaged(self, reason: str) -> DataError:
        return DataError(f"Cannot use {self.prefix}.idx: {reason}. Tokenize the data again.")


def _map(path: Path) -> NDArray[Any]:
    try:
        return np.asarray(np.memmap(path, mode="r")) if path.stat().st_size else np.empty(0, np.uint8)
    except OSError as error:
        raise DataError(
            f"Cannot read {path}: {error.strerror}. A token store is a .bin and an .idx."
        ) from None


class StoreSlice(NamedTuple):
    store: TokenStore
    start: int
    stop: int


class TokenView:
    def __init__(self, stretches: Iterable[StoreSlice]) -> None:
        self.slices = [stretch for stretch in stretches if stretch.stop > stretch.start]
        self._offsets = list(accumulate((stop - start for _, start, stop in self.slices), initial=0))

    @classmethod
    def of(cls, *stores: TokenStore) -> "TokenView":
        return cls(StoreSlice(store, 0, len(store)) for store in stores)

    def __len__(self) -> int:
        return self._offsets[-1]

    def part(self, start: int, stop: int) -> list[StoreSlice]:
        stretches = []
        for index in range(bisect_right(self._offsets, start) - 1, len(self.slices)):
            if self._offsets[index] >= stop:
                break
            store, first, last = self.slices[index]
            shift = first - self._offsets[index]
            stretches.append(StoreSlice(store, max(first, start + shift), min(last, stop + shift)))
        return stretches

    def document_lengths(self) -> Ids:
        starts = [
            offset + position - first
            for offset, (store, first, last) in zip(self._offsets, self.slices, strict=False)
            for position in (first, *store.starts_between(first + 1, last))
        ]
        lengths = np.diff([*starts, len(self)])
        return lengths[lengths > 0]

    def document_at(self, position: int) -> tuple[int, int]:
        """Equal for two positions only if they are in one document."""
        ((store, start, _),) = self.part(position % len(self), position % len(self) + 1)
        return id(store), store.document_at(start)

    def read(self, start: int, count: int) -> tuple[Ids, NDArray[np.bool_]]:
        """Tokens, and whether each opens a document. Reading wraps around at either end."""
        tokens, opens = np.empty(count, dtype=np.int64), np.zeros(count, dtype=np.bool_)
        filled = 0
        while filled < count:
            position = (start + filled) % len(self)
            index = bisect_right(self._offsets, position) - 1
            store, first, last = self.slices[index]
            begin = first + position - self._offsets[index]
            end = min(last, begin + count - filled)
            tokens[filled : filled + end - begin] = store.tokens[begin:end]
            opens[filled] = begin == first
            for document_start in store.starts_between(begin, end):
                opens[filled + document_start - begin] = True
            filled += end - begin
        return tokens, opens
