"""Choosing the spans of a text that GLM is to fill."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from etude.data.infilling import Marks, Mode, Span, TokenRow
from etude.data.store import Ids
from etude.data.tokenizer import Tokenizer

_LONGEST_SHORT_SPAN = 39
_SENTENCE_ENDS = frozenset("\n.?!;:。？！；…")

Random = np.random.Generator


@dataclass(frozen=True)
class Blanker:
    tokenizer: Tokenizer
    mask_probability: float = 0.15
    mean_span: float = 3.0
    sentence_share: float = 0.15
    least_long_share: float = 0.5
    suffix_probability: float = 0.5

    @cached_property
    def marks(self) -> Marks:
        return Marks.of(self.tokenizer)

    def __call__(self, text: Ids, mode: Mode, random: Random) -> TokenRow:
        """Unless the text's own end is to be written, Part A closes with the end token, as a prompt does."""
        marks, sample = self.marks, np.append(self.marks.start, text)
        if mode == "long" and (marks.end in text[:-1] or random.random() < self.suffix_probability):
            suffix = Span(len(sample) - self._long_length(len(sample), random), len(sample))
            return marks.blanked(sample, [suffix], mode, open_ended=True)
        sample = sample if sample[-1] == marks.end else np.append(sample, marks.end)
        spans = self.choose(sample, mode, random)
        return marks.blanked(sample, [spans[index] for index in random.permutation(len(spans))], mode)

    def choose(self, sample: Ids, mode: Mode, random: Random) -> list[Span]:
        """Never its first or last token, or the end of a document."""
        bounds = [0, *(np.flatnonzero(sample[1:-1] == self.marks.end) + 1).tolist(), len(sample) - 1]
        documents = [Span(before + 1, after) for before, after in pairwise(bounds) if after > before + 1]
        if not documents:
            return []
        if mode == "sentence":
            return self._sentences(sample, documents, random)
        if mode == "long":
            return scattered([self._long_length(len(sample), random)], documents[0], random)
        return self._short_spans(len(sample), documents, random)

    def _short_spans(self, size: int, documents: list[Span], random: Random) -> list[Span]:
        lengths: list[int] = []
        while sum(lengths) < max(1, math.floor(self.mask_probability * size)):
            lengths.append(1 + int(np.searchsorted(self._length_odds, random.random())))
        random.shuffle(lengths)
        *shorter, longest = sorted(documents, key=lambda document: document.stop - document.start)
        spans = []
        for document in shorter:
            budget = self.mask_probability * (document.stop - document.start)
            count = int(np.searchsorted(np.cumsum(lengths), budget, side="right"))
            spans += scattered(lengths[:count], document, random)
            lengths = lengths[count:]
        return spans + scattered(lengths, longest, random)

    def _sentences(self, sample: Ids, documents: list[Span], random: Random) -> list[Span]:
        sentences = []
        for start, stop in documents:
            ends = start + 1 + np.flatnonzero(self._ends_sentence[sample[start : stop - 1]])
            sentences += [Span(*bounds) for bounds in pairwise([start, *ends.tolist(), stop])]
        chosen = [sentences[index] for index in random.permutation(len(sentences))]
        covered = np.cumsum([stop - start for start, stop in chosen])
        return chosen[: 1 + np.searchsorted(covered, math.floor(self.sentence_share * len(sample)))]

    def _long_length(self, size: int, random: Random) -> int:
        most = max(1, size - 2)
        return int(random.integers(min(most, max(1, math.floor(self.least_long_share * size))), most + 1))

    @cached_property
    def _length_odds(self) -> NDArray[np.float64]:
        """The cumulative Poisson distribution, over the lengths from 1."""
        odds = np.cumsum(np.cumprod(self.mean_span / np.arange(1, _LONGEST_SHORT_SPAN + 1)))
        return odds / odds[-1]

    @cached_property
    def _ends_sentence(self) -> NDArray[np.bool_]:
        return np.array([not _SENTENCE_ENDS.isdisjoint(text) for text in self.tokenizer.texts])


def scattered(lengths: list[int], within: Span, random: Random) -> list[Span]:
    """In order, and none next to another. Those that do not fit are left out, but the first is cut to fit."""
    room = within.stop - within.start
    lengths = [min(length, room) for length in lengths]
    while (slack := room - sum(lengths) - len(lengths) + 1) < 0:
        lengths.pop()
    steps = np.array(lengths, dtype=np.int64) + 1
    starts = within.start + np.sort(random.integers(slack + 1, size=len(lengths))) + np.cumsum(steps) - steps
    return [Span(start, start + length) for start, length in zip(starts.tolist(), lengths, strict=True)]
