"""Cutting tokenized text into examples: packed end to end, or a document at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.data.corpus import Corpus
from etude.data.order import Example, Shuffled, Splits, mixed_by_tokens
from etude.data.store import Ids
from etude.data.view import TokenView
from etude.randomness import Stream


class Window(NamedTuple):
    """Each target with the token before it, which for a document's first is the start token."""

    inputs: Ids
    targets: Ids
    opens: NDArray[np.bool_]  # the target is the first of its document


class Passage(NamedTuple):
    view: TokenView
    start: int
    length: int

    def read(self) -> tuple[Ids, NDArray[np.bool_]]:
        return self.view.read(self.start, self.length)

    def window(self, start_id: int) -> Window:
        tokens, opens = self.view.read(self.start - 1, self.length + 1)
        return Window(np.where(opens[1:], start_id, tokens[:-1]), tokens[1:], opens[1:])


class Lazy(Sequence[Example]):
    """A sequence whose items are made when they are asked for."""

    def __init__(self, size: int, item: Callable[[int], Example]) -> None:
        self._size, self._item = size, item

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self._size)[index]
        return [self._item(i) for i in chosen] if isinstance(chosen, range) else self._item(chosen)


def packed(view: TokenView, length: int, shift: int | None = None) -> Sequence[Passage]:
    """Passages that hold every token once, the last of them short.

    With a `shift` they begin there instead, and the last is filled by wrapping around.
    """

    def passage(index: int) -> Passage:
        size = min(length, len(view) - (index * length if shift is None else 0))
        return Passage(view, index * length + (shift or 0), size)

    return Lazy(-(-len(view) // length), passage)


def by_document(view: TokenView, length: int) -> Sequence[Passage]:
    """A passage for each document, or several of about one size if it is too long for one."""
    sizes = view.document_lengths()
    parts = -(-sizes // length)
    starts, first_parts = np.cumsum(sizes) - sizes, np.cumsum(parts) - parts

    def passage(index: int) -> Passage:
        document = np.searchsorted(first_parts, index, side="right") - 1
        part = index - first_parts[document]
        start, stop = (int(sizes[document] * at // parts[document]) for at in (part, part + 1))
        return Passage(view, int(starts[document]) + start, stop - start)

    return Lazy(int(parts.sum()), passage)


def passage_splits(corpus: Corpus, length: int, packing: bool, stream: Stream) -> Splits[Passage]:
    def feed(view: TokenView, stream: Stream) -> Shuffled[Passage]:
        if packing:  # other cuts in each epoch show repeated text in new contexts
            return Shuffled(
                lambda epoch: packed(view, length, stream.fork("shift", epoch).below(len(view))), stream
            )
        return Shuffled.of(by_document(view, length), stream)

    views = list(corpus.train.values())
    feeds = [feed(view, stream.fork(index)) for index, view in enumerate(views)]
    sizes = [
        min(length, len(v)) if packing else len(v) / f.epoch_size for v, f in zip(views, feeds, strict=True)
    ]
    train, mean_size = mixed_by_tokens(feeds, sizes, corpus.weights)
    cut = packed if packing else by_document
    return Splits(
        train=train,
        valid={name: cut(view, length) for name, view in corpus.valid.items()},
        test={name: cut(view, length) for name, view in corpus.test.items()},
        tokens_per_example=mean_size,
        sources=Lazy(len(views), lambda index: cut(views[index], length)),
    )
