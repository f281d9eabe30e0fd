"""The order of the training data: an endless sequence in which any position is found at once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Generic, TypeVar

from etude.randomness import Stream

Example = TypeVar("Example")


class Feed(ABC, Generic[Example]):
    """Step after step takes the next `batch_size` positions, so a cursor is all a run has to store."""

    epoch_size: int

    @abstractmethod
    def __getitem__(self, position: int) -> Example: ...


@dataclass(frozen=True)
class Splits(Generic[Example]):
    train: Feed[Example]
    valid: Mapping[str, Sequence[Example]]  # by source
    test: Mapping[str, Sequence[Example]]
    tokens_per_example: float


class Shuffled(Feed[Example]):
    """Each example once an epoch. `examples` gives an epoch's, and so may cut them anew each time."""

    def __init__(self, examples: Callable[[int], Sequence[Example]], stream: Stream) -> None:
        self._examples = examples
        self._stream = stream
        self.epoch_size = len(examples(0))

    def __getitem__(self, position: int) -> Example:
        epoch, index = divmod(position, self.epoch_size)
        return self._examples(epoch)[self._stream.fork(epoch).permute(index, self.epoch_size)]


class Continuous(Feed[Example]):
    """For objectives that carry state: each row of a batch goes on where it left off."""

    def __init__(self, examples: Sequence[Example], rows: int) -> None:
        self._examples = examples
        self._rows = rows
        self.epoch_size = len(examples)

    def __getitem__(self, position: int) -> Example:
        step, row = divmod(position, self._rows)
        return self._examples[(step + row * max(1, self.epoch_size // self._rows)) % self.epoch_size]


class Mixture(Feed[Example]):
    """Interleaves feeds so evenly that every stretch of positions is close to the weights.

    With no weights, each feed's share is its size, and an epoch holds each example once.
    """

    def __init__(self, feeds: Sequence[Feed[Example]], weights: Sequence[float] | None = None) -> None:
        self._feeds = feeds
        self._weights = [Fraction(weight) for weight in weights or [feed.epoch_size for feed in feeds]]
        self.epoch_size = sum(feed.epoch_size for feed in feeds)

    def __getitem__(self, position: int) -> Example:
        low, high = 0, len(self._feeds)
        while high - low > 1:  # deal positions to two halves as a line is drawn on pixels
            middle = (low + high) // 2
            share = sum(self._weights[low:middle]) / sum(self._weights[low:high])
            before, after = (int(share * n + Fraction(1, 2)) for n in (position, position + 1))
            if after > before:
                position, high = before, middle
            else:
                position, low = position - before, middle
        return self._feeds[low][position]
