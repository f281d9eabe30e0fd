"""The examples of debiasing: sentences with one group's words, and those that should have no group."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.data.downloads import local
from etude.data.encoding import Encoded
from etude.data.order import Derived, Shuffled, Splits
from etude.data.sentences import Sentence, SentenceCorpus, SentenceSample
from etude.data.word_lists import WordList, grouped
from etude.errors import DataError
from etude.objectives.setup import Setup

_HELD_OUT = 1000  # for each group, at most


class Example(NamedTuple):
    encoded: Encoded
    word: NDArray[np.bool_]  # [tokens]: those of its word, or all if it has none
    group: int


class WordGroups:
    def __init__(self, setup: Setup) -> None:
        options, corpus, self._setup = setup.options, setup.corpus, setup
        assert isinstance(corpus, SentenceCorpus)
        encoding = setup.config.data.encoding
        attributes = [
            WordList.read(local(path, "objective.attributes"), encoding) for path in options.attributes
        ]
        stereotypes = (
            WordList.read(local(options.stereotypes, "objective.stereotypes"), encoding)
            if options.stereotypes
            else None
        )
        self._names = [*options.attributes, options.stereotypes or "none of the lists"]
        sizes = defaultdict[str, int](lambda: min(_HELD_OUT, options.sentences), train=options.sentences)
        samples: dict[tuple[str, int], SentenceSample] = {}
        for split, text in corpus.sentences():
            for group, sentence in grouped(text, attributes, stereotypes):
                if (split, group) not in samples:
                    samples[split, group] = SentenceSample(sizes[split], setup.config.data.split_seed)
                samples[split, group].add(sentence)
        self._too_long = 0
        self._examples = {key: self._encoded(sample.sentences(), key[1]) for key, sample in samples.items()}
        self.train = self._groups("train", "data.train")
        counts = ", ".join(
            f"{len(own):,} for {Path(name).name}" for name, own in zip(self._names, self.train, strict=True)
        )
        setup.observer.note(f"Sentences to train on: {counts}")
        if self._too_long:
            setup.observer.warn(f"left out {self._too_long:,} sentence(s) over data.seq_len={setup.seq_len}")

    def splits(self) -> Splits[Example]:
        """The groups take turns at the steps. An epoch ends when the smallest attribute group does."""
        rows, order = self._setup.batch_size, self._setup.order
        feeds = [Shuffled.of(own, order.fork(group)) for group, own in enumerate(self.train)]
        steps_each = -(-min(map(len, self.train[:-1])) // rows)
        turns = Shuffled.of(range(len(feeds)), order.fork("turns"))

        def example(position: int) -> Example:
            step, row = divmod(position, rows)
            round_, turn = divmod(step, len(feeds))
            # Until the model has moved, the attributes have nothing to hold it to.
            group = turns[step] if round_ else len(feeds) - 1 - turn
            return feeds[group][round_ * rows + row]

        corpus = self._setup.corpus
        valid, test = (
            {split: self._in_turn(split)} if getattr(corpus, split) else {} for split in ("valid", "test")
        )
        size = float(np.mean([len(each.word) for own in self.train for each in own]))
        return Splits(Derived(len(feeds) * steps_each * rows, example, rows), valid, test, size)

    def _in_turn(self, split: str) -> list[Example]:
        """So that the first few batches have every group."""
        groups = self._groups(split, f"data.{split}", attributes_too=False)
        return [own[index] for index in range(max(map(len, groups))) for own in groups if index < len(own)]

    def _groups(self, split: str, key: str, attributes_too: bool = True) -> list[list[Example]]:
        groups = [self._examples.get((split, group), []) for group in range(len(self._names))]
        for name, own in list(zip(self._names, groups, strict=True))[0 if attributes_too else -1 :]:
            if not own:
                raise DataError(
                    f"{key} has no sentence whose listed words are only from {name}. Give it more text."
                )
        return groups

    def _encoded(self, sentences: Sequence[Sentence], group: int) -> list[Example]:
        examples = []
        encodings = self._setup.corpus.tokenizer.literal.encode_batch(
            [sentence.text for sentence in sentences]
        )
        for (_, word), encoding in zip(sentences, encodings, strict=True):
            own = np.array(
                [not word or (start < word[1] and stop > word[0]) for start, stop in encoding.offsets]
            )
            self._too_long += len(own) > self._setup.seq_len
            if own.any() and len(own) <= self._setup.seq_len:
                examples.append(Example(Encoded.of(encoding.ids), own, group))
        return examples
