"""A corpus as sentences, and a sample of them."""

import hashlib
import heapq
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from etude.data.corpus import Corpus, RawCorpus
from etude.data.text_source import TextSource
from etude.data.tokenizer import Tokenizer
from etude.errors import DataError

_END = re.compile(
    r"""(?<!\bMr)(?<!\bMs)(?<!\bDr)(?<!\bSt)(?<!\bMrs)[.?!…]+["'”’)\]_]*(?=\s)|[。？！]|\n\s*\n"""
)
_LONGEST = 2**16  # characters; text with no end of sentence is not kept waiting for one


class Sentence(NamedTuple):
    text: str
    word: tuple[int, int] | None  # the characters of the one that it was chosen for


@dataclass(frozen=True)
class SentenceCorpus(Corpus):
    sentences: Callable[[], Iterator[tuple[str, str]]]  # each with its split


class SentenceFiles(RawCorpus):
    def tokenize(self, tokenizer: Tokenizer) -> SentenceCorpus:
        return SentenceCorpus(**vars(super().tokenize(tokenizer)), sentences=self._sentences)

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
