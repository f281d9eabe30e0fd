"""Text in the order that a model with memory reads it: each row of a batch goes on where it left off."""

from collections.abc import Sequence
from fractions import Fraction

from etude.data.corpus import Corpus
from etude.data.order import Continuous, Derived, Feed, Splits, interleaved
from etude.data.packing import Lazy, Passage, packed
from etude.data.view import TokenView

_SEGMENTS_IN_A_TURN = 32  # long enough that few segments lack a memory


def stream_splits(corpus: Corpus, length: int, rows: int) -> Splits[Passage]:
    # One view of all the sources, so that a passage's start alone says whether it follows another.
    whole = TokenView(stretch for view in corpus.train.values() for stretch in view.stretches)
    train: Feed[Passage] = Continuous(packed(whole, length), rows)
    if corpus.weights:
        train = Derived(train.epoch_size, _TakingTurns(corpus, whole, length, rows), rows)
    sizes = [len(view) for view in corpus.train.values()]
    weights = corpus.weights or sizes
    train.source_epochs = [
        weight / sum(weights) * len(whole) / size for weight, size in zip(weights, sizes, strict=True)
    ]
    valid, test = (
        {name: side_by_side(packed(view, length), rows) for name, view in views.items()}
        for views in (corpus.valid, corpus.test)
    )
    return Splits(train, valid, test, min(length, len(whole)))


def side_by_side(segments: Sequence[Passage], rows: int) -> Sequence[Passage]:
    """Each once, ordered so that batch after batch, a row has consecutive ones."""
    steps, longer = divmod(len(segments), rows)

    def segment(index: int) -> Passage:
        step, row = divmod(index, rows)
        return segments[row * steps + min(row, longer) + step]

    return Lazy(len(segments), segment)


class _TakingTurns:
    """For sources with weights: a row reads a run of one source's segments, and then is dealt another."""

    def __init__(self, corpus: Corpus, whole: TokenView, length: int, rows: int) -> None:
        self._whole, self._rows = whole, rows
        self._weights = [Fraction(weight) for weight in corpus.weights or ()]
        self._sizes = [len(view) for view in corpus.train.values()]
        self._segments = [packed(view, length) for view in corpus.train.values()]

    def __call__(self, position: int) -> Passage:
        step, row = divmod(position, self._rows)
        round_, within = divmod(step, _SEGMENTS_IN_A_TURN)
        source, turn = interleaved(self._weights, round_ * self._rows + row)
        segments = self._segments[source]
        laps, index = divmod(turn * _SEGMENTS_IN_A_TURN, len(segments))
        # Each lap starts one further on, or a short source's turns might all be alike.
        own = segments[(index + laps + within) % len(segments)]
        return Passage(self._whole, sum(self._sizes[:source]) + own.start, own.length)
