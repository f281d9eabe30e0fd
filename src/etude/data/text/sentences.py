"""A corpus as sentences, and a sample of them.

Sorting sentences into groups by the words that they have.
"""

import hashlib
import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from etude.data.io.text_files import numbered_lines, open_text
from etude.data.text.corpus import TextDataset, TextDatasetBuilder
from etude.data.text.sources import TextSource
from etude.data.text.tokenizer import Tokenizer
from etude.errors import DataError

_END = re.compile(
    r"""(?<!\bMr)(?<!\bMs)(?<!\bDr)(?<!\bSt)(?<!\bMrs)[.?!…]+["'”’)\]_]*(?=\s)|[。？！]|\n\s*\n"""
)
_LONGEST = 2**16  # characters; text with no end of sentence is not kept waiting for one


class Sentence(NamedTuple):
    text: str
    word: tuple[int, int] | None  # the characters of the one that it was chosen for


@dataclass(frozen=True)
class SentenceDataset(TextDataset):
    sentences: Callable[[], Iterator[tuple[str, str]]]  # each with its split


class SentenceDatasetBuilder(TextDatasetBuilder):
    def tokenize(self, tokenizer: Tokenizer) -> SentenceDataset:
        return SentenceDataset(**vars(super().tokenize(tokenizer)), sentences=self._sentences)

    def _sentences(self) -> Iterator[tuple[str, str]]:
        for given_as, parts in self._splits.items():
            for part in parts:
                if not isinstance(part, TextSource):
                    raise DataError(
                        f"{part.source.path} is tokenized already, but this recipe looks for words."
                    )
                pending = ""
                for span in self._spans(part, "Finding sentences in"):
                    text, start = pending + span.text + "\n\n" * span.closes, 0
                    for end in _END.finditer(text):
                        yield span.split if given_as == "train" else given_as, text[start : end.end()]
                        start = end.end()
                    pending = "" if span.closes else text[start:][-_LONGEST:]


class SentenceSample:
    """At most `size` of the sentences added, the same ones in any order, and none twice."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._heap: list[tuple[bytes, Sentence]] = []
        self._held: set[Sentence] = set()

    def add(self, sentence: Sentence) -> None:
        if sentence not in self._held:
            rank = hashlib.blake2b(repr((self._seed, *sentence)).encode(), digest_size=12).digest()
            self._held.add(sentence)
            heapq.heappush(self._heap, (rank, sentence))
            if len(self._heap) > self._size:
                self._held.remove(heapq.heappop(self._heap)[1])

    def sentences(self) -> list[Sentence]:
        return [sentence for _, sentence in sorted(self._heap)]


_LETTER = r"[^\W_]"  # plain text marks italics with underscores

_WORD = re.compile(f"{_LETTER}+")

_FEWEST_WORDS, _MOST_WORDS = 2, 128


class WordList:
    """Matches whole words, whatever their case. An entry may be a phrase, with spaces or underscores."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._by_first_word: dict[str, list[re.Pattern[str]]] = defaultdict(list)
        for entry in dict.fromkeys(" ".join(entry.lower().replace("_", " ").split()) for entry in entries):
            if first := _WORD.search(entry):
                spelled = re.escape(entry.replace("’", "'")).replace("'", "['’]")
                self._by_first_word[first[0]].append(
                    re.compile(f"(?<!{_LETTER}){spelled}(?!{_LETTER})", re.IGNORECASE)
                )

    @classmethod
    def read(cls, path: Path, encoding: str | None = None) -> "WordList":
        with open_text(path, encoding) as file:
            words = cls(line for _, line in numbered_lines(file, path))
        if not words._by_first_word:
            raise DataError(f"{path} holds no words.")
        return words

    def places(self, text: str, words: set[str]) -> list[tuple[int, int]]:
        """Where each entry first occurs, in order. `words` are the text's, in lower case."""
        patterns = (p for word in words & self._by_first_word.keys() for p in self._by_first_word[word])
        return sorted({match.span() for pattern in patterns if (match := pattern.search(text))})


def group_sentence(
    text: str, attributes: Sequence[WordList], stereotypes: WordList | None
) -> list[tuple[int, Sentence]]:
    """Each with its group: that of its one attribute list, or with none, the one after the last."""
    text = " ".join(text.split())
    if not _FEWEST_WORDS <= len(words := _WORD.findall(text.lower())) <= _MOST_WORDS:
        return []
    present = set(words)
    found = [
        (group, places[0]) for group, own in enumerate(attributes) if (places := own.places(text, present))
    ]
    if found:
        return [(group, Sentence(text, place)) for group, place in found if len(found) == 1]
    targets = stereotypes.places(text, present) if stereotypes else [None]
    return [(len(attributes), Sentence(text, place)) for place in targets]
