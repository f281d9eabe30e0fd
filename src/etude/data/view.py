"""Stretches of token stores, read as one long sequence."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.data.store import Ids, TokenStore


class Stretch(NamedTuple):
    store: TokenStore
    start: int
    stop: int


class TokenView:
    def __init__(self, stretches: Iterable[Stretch]) -> None:
        self.stretches = [stretch for stretch in stretches if stretch.stop > stretch.start]
        self._offsets = list(accumulate((stop - start for _, start, stop in self.stretches), initial=0))

    @classmethod
    def of(cls, *stores: TokenStore) -> "TokenView":
        return cls(Stretch(store, 0, len(store)) for store in stores)

    def __len__(self) -> int:
        return self._offsets[-1]

    def part(self, start: int, stop: int) -> list[Stretch]:
        stretches = []
        for index in range(bisect_right(self._offsets, start) - 1, len(self.stretches)):
            if self._offsets[index] >= stop:
                break
            store, first, last = self.stretches[index]
            shift = first - self._offsets[index]
            stretches.append(Stretch(store, max(first, start + shift), min(last, stop + shift)))
        return stretches

    def document_lengths(self) -> Ids:
        starts = [
            offset + position - first
            for offset, (store, first, last) in zip(self._offsets, self.stretches, strict=False)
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
            store, first, last = self.stretches[index]
            begin = first + position - self._offsets[index]
            end = min(last, begin + count - filled)
            tokens[filled : filled + end - begin] = store.tokens[begin:end]
            opens[filled] = begin == first
            for document_start in store.starts_between(begin, end):
                opens[filled + document_start - begin] = True
            filled += end - begin
        return tokens, opens
