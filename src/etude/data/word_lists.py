"""Sorting sentences into groups by the words that they have."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from etude.data.sentences import Sentence
from etude.data.text_files import numbered_lines, open_text
from etude.errors import DataError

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


def grouped(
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
