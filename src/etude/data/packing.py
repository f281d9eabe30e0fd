"""Cutting documents, laid end to end, into sequences for next-token prediction."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.data.corpus import Corpus
from etude.data.order import Example, Mixture, Shuffled, Splits
from etude.data.store import Ids
from etude.data.view import TokenView
from etude.randomness import Stream


class Window(NamedTuple):
    """Each target with the token before it, which for a document's first is the start token."""

    inputs: Ids
    targets: Ids
    opens: NDArray[np.bool_]  # the target is the first of its document


class Lazy(Sequence[Example]):
    """A sequence whose items are made when they are asked for."""

    def __init__(self, size: int, item: Callable[[int], Example]) -> None:
        self._size, self._item = size, item

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self._size)[index]
        return [self._item(i) for i in chosen] if isinstance(chosen, range) else self._item(chosen)


def windows(view: TokenView, length: int, start_id: int, shift: int | None = None) -> Sequence[Window]:
    """Windows in which every token is a target once, the last of them short.

    With a `shift` they begin there instead, and the last is filled by wrapping around.
    """

    def window(index: int) -> Window:
        size = min(length, len(view) - (index * length if shift is None else 0))
        tokens, opens = view.read(index * length + (shift or 0) - 1, size + 1)
        return Window(np.where(opens[1:], start_id, tokens[:-1]), tokens[1:], opens[1:])

    return Lazy(-(-len(view) // length), window)


def packed_splits(corpus: Corpus, length: int, stream: Stream) -> Splits[Window]:
    start_id = corpus.tokenizer.start_id

    def feed(view: TokenView, stream: Stream) -> Shuffled[Window]:
        # Other cuts in each epoch show repeated text in new contexts.
        return Shuffled(
            lambda epoch: windows(view, length, start_id, stream.fork("shift", epoch).below(len(view))),
            stream,
        )

    feeds = [feed(view, stream.fork(index)) for index, view in enumerate(corpus.train.values())]
    # Weights are shares of tokens, and a source shorter than one window has short windows.
    sizes = [min(length, len(view)) for view in corpus.train.values()]
    weights = corpus.weights and [w * (length / size) for w, size in zip(corpus.weights, sizes, strict=True)]
    return Splits(
        train=Mixture(feeds, weights),
        valid={name: windows(view, length, start_id) for name, view in corpus.valid.items()},
        test={name: windows(view, length, start_id) for name, view in corpus.test.items()},
        tokens_per_example=max(sizes),
    )
