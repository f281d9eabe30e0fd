"""Running a teacher over the data once, so that any number of runs can learn from what it said."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from etude.config.keys import FREE_KEYS, settings_of
from etude.data.cache import Cache
from etude.data.data_files import DataFiles
from etude.data.order import Mixture, Shuffled, Splits
from etude.data.packing import Lazy
from etude.data.row_files import Records
from etude.data.top_logits import Top, TopLogits, write_top_logits
from etude.inference.batches import rows_at_once
from etude.model.inputs import Inputs
from etude.model.layout import select
from etude.model.networks import Network
from etude.objectives.setup import Setup
from etude.randomness import Stream

_LOGITS_AT_ONCE = 2**24


class Numbered(NamedTuple):
    example: Any
    number: int

    @property
    def stream(self) -> Stream:
        """Its masks must be those that the teacher saw, in every epoch and run."""
        return Stream(0).fork("stored", self.number)


class StoredTeacher:
    def __init__(self, splits: Splits[Any], setup: Setup) -> None:
        """Its own `splits` have the same examples, each cut in one fixed way and numbered."""
        assert isinstance(splits.train, Mixture)
        self._setup, self._parts = setup, list[Sequence[Numbered]]()
        feeds = [
            Shuffled.of(self._numbered(own), setup.order.fork(index))
            for index, own in enumerate(splits.sources)
        ]
        valid, test = (
            {name: self._numbered(own) for name, own in part.items()} for part in (splits.valid, splits.test)
        )
        self.splits = Splits(Mixture(feeds, splits.train.weights), valid, test, splits.tokens_per_example)

    def key(self, teacher_digest: str, files: DataFiles, ignored_options: Iterable[str]) -> Any:
        """All that the logits depend on. The `ignored_options` have no say in what the teacher reads."""
        config, corpus = self._setup.config, self._setup.corpus
        ignored = {*FREE_KEYS, *(f"objective.{name}" for name in ignored_options)}
        reading = {
            key: value
            for key, value in (settings_of(config) | files.fingerprints()).items()
            if key.startswith(("data.", "objective.")) and key not in ignored
        }
        # Validation rows are reordered when only some of them are scored.
        reordered = bool(config.eval.max_batches) and isinstance(corpus, Records)
        return [
            teacher_digest,
            corpus.tokenizer.digest,
            reading,
            reordered,
            corpus.split.digest,
            corpus.headline(),
        ]

    def open(
        self,
        key: Any,
        k: int,
        load: Callable[[], Network],
        inputs_of: Callable[[Sequence[Numbered]], Inputs],
        logits_of: Callable[[Network, Inputs], Callable[[slice], Tensor]],
    ) -> TopLogits:
        """The teacher is loaded only if the logits are not cached."""

        @torch.no_grad()
        def batches() -> Iterator[tuple[list[int], Top]]:
            teacher, done, total = load(), 0, sum(map(len, self._parts))
            size = rows_at_once(round(self.splits.tokens_per_example), teacher.device)
            for examples in (
                part[at : at + size] for part in self._parts for at in range(0, len(part), size)
            ):
                inputs = inputs_of(examples)
                counts = _scored_in_each(inputs)
                yield counts, _top(logits_of(teacher, inputs.to(teacher.device)), sum(counts), k, teacher)
                self._setup.observer.working("Running the teacher", done := done + len(examples), total)

        cache = Cache(self._setup.config.data.cache)
        return TopLogits(
            cache.entry("teachers", [key, k], lambda folder: write_top_logits(folder, batches())), k
        )

    def _numbered(self, examples: Sequence[Any]) -> Sequence[Numbered]:
        first = sum(map(len, self._parts))
        self._parts.append(Lazy(len(examples), lambda index: Numbered(examples[index], first + index)))
        return self._parts[-1]


def spread(top: tuple[Tensor, Tensor], size: int) -> Callable[[slice], Tensor]:
    """As whole rows of logits, in which what was not stored is impossible."""
    return partial(_spread, *top, size)


def _spread(logits: Tensor, ids: Tensor, size: int, rows: slice) -> Tensor:
    return logits.new_full((len(logits[rows]), size), -torch.inf).scatter_(1, ids[rows], logits[rows])


def _scored_in_each(inputs: Inputs) -> list[int]:
    layout = inputs.layout
    rows = layout.unpad(torch.arange(layout.rows)[:, None].expand(-1, layout.width))
    return select(rows, inputs.read).bincount(minlength=layout.rows).tolist()


def _top(logits: Callable[[slice], Tensor], count: int, k: int, teacher: Network) -> Top:
    """A vocabulary's are shifted to peak at zero, where 16 bits are finest. A task's mean what they are."""
    size = max(1, _LOGITS_AT_ONCE // teacher.architecture.vocab_size)
    parts = [logits(slice(at, at + size)).float().topk(k) for at in range(0, max(1, count), size)]
    values, ids = (torch.cat(own).cpu().numpy() for own in zip(*parts, strict=True))
    shifted = values if teacher.architecture.task else values - values[:, :1]
    return shifted.astype(np.float16), ids.astype(np.int32)
