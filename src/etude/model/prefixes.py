"""Reading once a prefix that several rows share, such as a system prompt or the schemas of tools.

In a causal model, a token's states depend only on the tokens up to it. So a row that begins as another does
needs only its later tokens in the batch, and attends to the other's keys for the rest.
"""

from bisect import bisect_left
from collections.abc import Container, Hashable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Generic, TypeVar

import numpy as np
import torch

from etude.model.layout import Indices, KeyIndices, Layout
from etude.utils.sequences import common_prefix_length

Key = TypeVar("Key", bound=Hashable)

_WORTHWHILE = 0.9  # prefixes are shared if that leaves at most this share of the tokens
# After a prefix, a row needs a mask and copies of its keys. In a long row, only a long prefix repays those.
_SHORT_ROW, _LEAST_OF_A_LONG_ROW = 512, 0.4


class PrefixIndex(Generic[Key]):
    """Sequences of tokens in sorted order, in which the one that shares most with another is beside it."""

    def __init__(self) -> None:
        self._entries: list[tuple[list[int], Key]] = []

    def add(self, key: Key, tokens: list[int]) -> tuple[Key, int]:
        """Add a sequence, and return the key of the one that shares most with it, and how many tokens."""
        at, best = bisect_left(self._entries, tokens, key=itemgetter(0)), (key, 0)
        for other, other_key in self._entries[max(0, at - 1) : at + 1]:
            best = max(best, (other_key, common_prefix_length([tokens, other])), key=itemgetter(1))
        self._entries.insert(at, (tokens, key))
        return best

    def keep(self, keys: Container[Key]) -> None:
        """Forget all the other sequences."""
        self._entries = [entry for entry in self._entries if entry[1] in keys]


def continuing_layout(starts: Sequence[int], counts: Sequence[int]) -> Layout:
    """Lay out causal rows of `counts` tokens, whose positions go on from `starts`."""
    layout = Layout.of(counts, causal=True)
    return replace(layout, positions=layout.positions + torch.from_numpy(np.repeat(starts, counts)))


def share_prefixes(rows: Sequence[Indices]) -> tuple[Layout, Indices] | None:
    """Lay out causal rows of tokens without what repeats an earlier row's start, unless that saves little.

    Also return, for each token of the rows end to end, the index of the token that stands for it.
    """
    index, indices, starts, total = PrefixIndex[int](), list[Indices](), list[int](), 0
    for number, row in enumerate(rows):
        source, shared = index.add(number, row.tolist())
        # A copy is read in full, since a row's memory is measured on copies of one.
        is_copy = source != number and shared == len(row) == len(rows[source])
        shared = min(shared, len(row) - 1)  # each row keeps a token of its own
        if is_copy or (len(row) > _SHORT_ROW and shared < _LEAST_OF_A_LONG_ROW * len(row)):
            shared = 0
        own = np.arange(total, total + len(row) - shared)
        indices.append(np.concatenate([indices[source][:shared], own]) if shared else own)
        starts.append(shared)
        total += len(own)
    if total > _WORTHWHILE * sum(map(len, rows)):
        return None
    counts = [len(row) - start for row, start in zip(rows, starts, strict=True)]
    layout = replace(continuing_layout(starts, counts), key_indices=KeyIndices(indices, counts))
    return layout, np.concatenate(indices)
