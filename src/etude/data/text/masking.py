"""Hiding tokens for a model to predict: BERT's masking, and GLM's blank infilling (Du et al., 2022).

An infilling row is Part A, the text with a mask token in place of each span, and then Part B, those spans.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from etude.data.text.token_store import Ids
from etude.data.text.tokenizer import PIPELINE_FILE, Tokenizer

Random = np.random.Generator
MaskUnit = Literal["token", "word", "ngram"]
_NGRAM_ODDS = np.array([6, 3, 2]) / 11  # of one, two and three words
_MASKED_SHARE, _KEPT_SHARE = 0.8, 0.1  # the rest turn into random tokens

InfillMode = Literal["short", "sentence", "long"]
MASKS: dict[InfillMode, str] = {"short": "[MASK]", "sentence": "[sMASK]", "long": "[gMASK]"}
_MASK_ROLES: dict[InfillMode, str] = {"short": "mask", "sentence": "sentence_mask", "long": "long_mask"}
_TOKENS = {"cls": "[CLS]", "mask": MASKS["short"], "span_start": "[sop]", "span_end": "[eop]"}

_MAX_SHORT_SPAN = 39
_SENTENCE_ENDS = frozenset("\n.?!;:。？！；…")


class MaskedTokens(NamedTuple):
    """A masked copy of some tokens, and the positions to predict."""

    inputs: Ids
    chosen: Ids  # positions, in order


@dataclass(frozen=True)
class Masker:
    """BERT's masking: of the chosen tokens, 80% are masked, 10% kept and 10% replaced at random."""

    tokenizer: Tokenizer
    probability: float
    unit: MaskUnit

    def __call__(self, tokens: Ids, random: Random) -> MaskedTokens:
        chosen = self.choose(tokens, random)
        inputs, draws, ordinary = tokens.copy(), random.random(len(chosen)), self.tokenizer.ordinary_ids
        inputs[chosen[draws < _MASKED_SHARE]] = self.tokenizer.required_id("mask")
        swapped = chosen[draws >= _MASKED_SHARE + _KEPT_SHARE]
        inputs[swapped] = ordinary[random.integers(len(ordinary), size=len(swapped))]
        return MaskedTokens(inputs, chosen)

    def choose(self, tokens: Ids, random: Random) -> Ids:
        """Return the positions to predict: at most `probability` of them, and never a special token's."""
        eligible = self.tokenizer.token_bytes[tokens] > 0
        budget = max(1, round(self.probability * len(tokens)))
        if self.unit == "token":
            return np.sort(random.permutation(np.flatnonzero(eligible))[:budget])
        return np.flatnonzero(self._choose_words(tokens, eligible, budget, random))

    def _choose_words(
        self, tokens: Ids, eligible: NDArray[np.bool_], budget: int, random: Random
    ) -> NDArray[np.bool_]:
        starts = self.tokenizer.starts_word[tokens] | ~eligible | np.append(True, ~eligible[:-1])
        bounds = [*np.flatnonzero(starts).tolist(), len(tokens)]
        words = len(bounds) - 1
        counts = random.choice(3, words, p=_NGRAM_ODDS) + 1 if self.unit == "ngram" else [1] * words
        free = eligible.copy()
        for word in random.permutation(words).tolist():
            start = bounds[word]
            stops = [stop for stop in bounds[word + 1 : word + 1 + counts[word]] if stop - start <= budget]
            if stops and free[start : stops[-1]].all():
                free[start : stops[-1]] = False
                budget -= stops[-1] - start
                if not budget:
                    break
        return eligible & ~free


class Span(NamedTuple):
    """A range of tokens."""

    start: int
    stop: int


class TokenRow(NamedTuple):
    """A row for a language model. Without blanks it is simply read from left to right."""

    inputs: Ids
    targets: Ids  # of the last inputs
    places: Ids | None = None  # with blanks, [2, inputs]: positions, and positions within spans
    order: Ids | None = None  # with blanks: where the sample's tokens are among the inputs


@dataclass(frozen=True)
class InfillTokens:
    """The ids of the special tokens of infilling, and the rows that are built with them."""

    start: int
    end: int
    span_start: int
    span_end: int
    masks: dict[InfillMode, int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "InfillTokens":
        """Look the tokens up. A mode with no mask token of its own uses the ordinary one."""
        masks = {mode: tokenizer.required_id(role, "mask") for mode, role in _MASK_ROLES.items()}
        spans = tokenizer.required_id("span_start"), tokenizer.required_id("span_end")
        return cls(tokenizer.start_id, tokenizer.end_id, *spans, masks)

    def build_row(
        self, sample: Ids, spans: Sequence[Span], mode: InfillMode, open_ended: bool = False
    ) -> TokenRow:
        """Blank out the spans, and list them in Part B in this order. `open_ended` omits the end token."""
        kept, part_a = np.ones(len(sample), dtype=np.bool_), sample.copy()
        for start, stop in spans:
            kept[start + 1 : stop], part_a[start] = False, self.masks[mode]
        order = np.cumsum(kept) - 1
        inputs, targets, size = [part_a[kept]], [sample[:0]], int(kept.sum())
        places = [np.stack([np.arange(size), np.zeros(size, dtype=np.int64)])]
        for start, stop in spans:
            count = stop - start + (0 if open_ended else 1)
            inputs.append(np.append(self.span_start, sample[start:stop])[:count])
            targets.append(np.append(sample[start:stop], self.span_end)[:count])
            places.append(np.stack([np.full(count, order[start]), np.arange(1, count + 1)]))
            order[start:stop] = size + 1 + np.arange(stop - start)
            size += count
        if open_ended:
            order = order[:-1]  # the last token is then only a target
        return TokenRow(np.concatenate(inputs), np.concatenate(targets), np.hstack(places), order)

    def build_continuation(self, tokens: Sequence[int] | Ids, scored: int) -> TokenRow:
        """Build a row in which the last `scored` tokens are a long span that follows the others."""
        sample = np.array(tokens if tokens[0] == self.start else [self.start, *tokens], dtype=np.int64)
        return self.build_row(sample, [Span(len(sample) - scored, len(sample))], "long", open_ended=True)


def prepare_for_infilling(tokenizer: Tokenizer, own_masks: bool) -> Tokenizer:
    """Add the special tokens of infilling. With `own_masks`, sentences and long spans each get a mask."""
    by_mode = {f"{_MASK_ROLES[mode]}_token": MASKS[mode] for mode in ("sentence", "long")}
    settings = {key: value for key, value in tokenizer.settings.items() if key not in by_mode}
    settings |= {f"{role}_token": tokenizer.special_token(role) or token for role, token in _TOKENS.items()}
    settings |= {"bos_token": settings["cls_token"]} | (by_mode if own_masks else {})
    backend = tokenizers.Tokenizer.from_str(tokenizer.files()[PIPELINE_FILE])
    marks = [settings[key] for key in (*(f"{role}_token" for role in _TOKENS), *by_mode) if key in settings]
    backend.add_special_tokens(marks)
    start, end = settings["cls_token"], str(backend.id_to_token(tokenizer.end_id))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        [start, "$A", end], [start, "$A", end, "$B", end], [(t, backend.token_to_id(t)) for t in (start, end)]
    )
    return Tokenizer(backend.to_str(), settings)


def has_own_masks(tokenizer: Tokenizer) -> bool:
    """Return whether each mode has its own mask, or would get one since infilling is not set up yet."""
    return not tokenizer.special_token("span_start") or bool(tokenizer.special_token(_MASK_ROLES["long"]))


@dataclass(frozen=True)
class SpanMasker:
    """Chooses the spans of a text that GLM is to fill, and builds the row."""

    tokenizer: Tokenizer
    mask_probability: float = 0.15
    mean_span: float = 3.0
    sentence_share: float = 0.15
    least_long_share: float = 0.5
    suffix_probability: float = 0.5

    @cached_property
    def marks(self) -> InfillTokens:
        """The ids of the tokenizer's special tokens for infilling."""
        return InfillTokens.of(self.tokenizer)

    def __call__(self, text: Ids, mode: InfillMode, random: Random) -> TokenRow:
        """Build a row. Part A ends with the end token, as a prompt does, unless the blank is the suffix."""
        marks, sample = self.marks, np.append(self.marks.start, text)
        if mode == "long" and (marks.end in text[:-1] or random.random() < self.suffix_probability):
            suffix = Span(len(sample) - self._long_length(len(sample), random), len(sample))
            return marks.build_row(sample, [suffix], mode, open_ended=True)
        sample = sample if sample[-1] == marks.end else np.append(sample, marks.end)
        spans = self.choose(sample, mode, random)
        return marks.build_row(sample, [spans[index] for index in random.permutation(len(spans))], mode)

    def choose(self, sample: Ids, mode: InfillMode, random: Random) -> list[Span]:
        """Choose spans. None has the sample's first or last token, or the end of a document."""
        bounds = [0, *(np.flatnonzero(sample[1:-1] == self.marks.end) + 1).tolist(), len(sample) - 1]
        documents = [Span(before + 1, after) for before, after in pairwise(bounds) if after > before + 1]
        if not documents:
            return []
        if mode == "sentence":
            return self._sentences(sample, documents, random)
        if mode == "long":
            return scatter_spans([self._long_length(len(sample), random)], documents[0], random)
        return self._short_spans(len(sample), documents, random)

    def _short_spans(self, size: int, documents: list[Span], random: Random) -> list[Span]:
        lengths: list[int] = []
        while sum(lengths) < max(1, math.floor(self.mask_probability * size)):
            lengths.append(1 + int(np.searchsorted(self._length_cdf, random.random())))
        random.shuffle(lengths)
        *shorter, longest = sorted(documents, key=lambda document: document.stop - document.start)
        spans = []
        for document in shorter:
            budget = self.mask_probability * (document.stop - document.start)
            count = int(np.searchsorted(np.cumsum(lengths), budget, side="right"))
            spans += scatter_spans(lengths[:count], document, random)
            lengths = lengths[count:]
        return spans + scatter_spans(lengths, longest, random)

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
    def _length_cdf(self) -> NDArray[np.float64]:
        """The cumulative Poisson distribution of span lengths, from 1 up."""
        odds = np.cumsum(np.cumprod(self.mean_span / np.arange(1, _MAX_SHORT_SPAN + 1)))
        return odds / odds[-1]

    @cached_property
    def _ends_sentence(self) -> NDArray[np.bool_]:
        return np.array([not _SENTENCE_ENDS.isdisjoint(text) for text in self.tokenizer.texts])


def scatter_spans(lengths: list[int], within: Span, random: Random) -> list[Span]:
    """Place spans of these lengths at random, in order and with none next to another.

    Those that do not fit are left out, but the first is cut to fit.
    """
    room = within.stop - within.start
    lengths = [min(length, room) for length in lengths]
    while sum(lengths) + len(lengths) - 1 > room:
        lengths.pop()
    slack = room - sum(lengths) - len(lengths) + 1
    steps = np.array(lengths, dtype=np.int64) + 1
    starts = within.start + np.sort(random.integers(slack + 1, size=len(lengths))) + np.cumsum(steps) - steps
    return [Span(start, start + length) for start, length in zip(starts.tolist(), lengths, strict=True)]
