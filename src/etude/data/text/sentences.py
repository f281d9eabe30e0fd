"""Reading a corpus as sentences, sampling them, and grouping them by word lists, as debiasing needs."""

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

_SENTENCE_END = re.compile(
    r"""(?<!\bMr)(?<!\bMs)(?<!\bDr)(?<!\bSt)(?<!\bMrs)[.?!…]+["'”’)\]_]*(?=\s)|[。？！]|\n\s*\n"""
)
_MAX_PENDING_CHARS = 2**16  # characters; text with no end of sentence is not kept waiting for one

_LETTER = r"[^\W_]"  # plain text marks italics with underscores
_WORD = re.compile(f"{_LETTER}+")
_MIN_WORDS, _MAX_WORDS = 2, 128


class Sentence(NamedTuple):
    """A sentence, and the word for which it was chosen."""

    text: str
    word: tuple[int, int] | None  # its span of characters


@dataclass(frozen=True)
class SentenceDataset(TextDataset):
    """A text dataset that can also be read as sentences."""

    sentences: Callable[[], Iterator[tuple[str, str]]]  # yields (split, sentence)


class SentenceDatasetBuilder(TextDatasetBuilder):
    """Builds a `SentenceDataset`. It needs raw text, not token stores."""

    def tokenize(self, tokenizer: Tokenizer) -> SentenceDataset:
        return SentenceDataset(**vars(super().tokenize(tokenizer)), sentences=self._sentences)

    def _sentences(self) -> Iterator[tuple[str, str]]:
        for given_as, parts in self._readers.items():
            for part in parts:
                if not isinstance(part, TextSource):
                    raise DataError(
                        f"{part.source.path} is tokenized already, but this recipe looks for words."
                    )
                pending = ""
                for span in part.spans(self._ranges(part), "Finding sentences in"):
                    text, start = pending + span.text + ("\n\n" if span.closes else ""), 0
                    for end in _SENTENCE_END.finditer(text):
                        yield span.split if given_as == "train" else given_as, text[start : end.end()]
                        start = end.end()
                    pending = "" if span.closes else text[start:][-_MAX_PENDING_CHARS:]


class SentenceSample:
    """A random sample of at most `size` distinct sentences, whatever the order in which they are added."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._heap: list[tuple[bytes, Sentence]] = []
        self._held: set[Sentence] = set()

    def add(self, sentence: Sentence) -> None:
        """Offer a sentence to the sample."""
        if sentence not in self._held:
            rank = hashlib.blake2b(repr((self._seed, *sentence)).encode(), digest_size=12).digest()
            self._held.add(sentence)
            heapq.heappush(self._heap, (rank, sentence))
            if len(self._heap) > self._size:
                self._held.remove(heapq.heappop(self._heap)[1])

    def sentences(self) -> list[Sentence]:
        """Return the sample, in a random but fixed order."""
        return [sentence for _, sentence in sorted(self._heap)]


class WordList:
    """Matches whole words, whatever their case. An entry may be a phrase, with spaces or underscores."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._by_first_word: dict[str, list[re.Pattern[str]]] = defaultdict(list)
        for entry in dict.fromkeys(" ".join(entry.lower().replace("_", " ").split()) for entry in entries):
            if first := _WORD.search(entry):
                spelled = re.escape(entry.replace("’", "'")).replace("'", "['’]")
                pattern = re.compile(f"(?<!{_LETTER}){spelled}(?!{_LETTER})", re.IGNORECASE)
                self._by_first_word[first[0]].append(pattern)

    @classmethod
    def read(cls, path: Path, encoding: str | None = None) -> "WordList":
        """Read a file with an entry on each line."""
        with open_text(path, encoding) as file:
            words = cls(line for _, line in numbered_lines(file, path))
        if not words._by_first_word:
            raise DataError(f"{path} holds no words.")
        return words

    def find(self, text: str, words: set[str]) -> list[tuple[int, int]]:
        """Return the span where each entry first occurs, in order. `words` are the text's, in lower case."""
        patterns = (p for word in words & self._by_first_word.keys() for p in self._by_first_word[word])
        matches = (pattern.search(text) for pattern in patterns)
        return sorted({match.span() for match in matches if match})


def group_sentence(
    text: str, attributes: Sequence[WordList], stereotypes: WordList | None
) -> list[tuple[int, Sentence]]:
    """Return a sentence with its group, which is the index of the one attribute list that it matches.

    A sentence that matches several lists is dropped. One that matches none is in the group after the last,
    once for each stereotype word that it has.
    """
    text = " ".join(text.split())
    words = _WORD.findall(text.lower())
    if not _MIN_WORDS <= len(words) <= _MAX_WORDS:
        return []
    present = set(words)
    matches = [attribute.find(text, present) for attribute in attributes]
    found = [(group, Sentence(text, spans[0])) for group, spans in enumerate(matches) if spans]
    if found:
        return found if len(found) == 1 else []
    targets = stereotypes.find(text, present) if stereotypes else [None]
    return [(len(attributes), Sentence(text, span)) for span in targets]
