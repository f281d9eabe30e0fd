"""Rows for the speed benchmark: from public data sets if they are there, or else made up."""

import csv
import json
import random
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]

DATA_HELP = (
    "real rows instead of made-up ones. The folder has stsb/*.csv (STS-B: sentence1), sst2/*.tsv (SST-2: "
    "sentence), dialogsum/*.jsonl (DialogSum: dialogue, summary), preference/polite/*.jsonl (the preference "
    "data of Sebastian Raschka's LLMs-from-scratch: prompt, chosen, rejected), nli-triplets/*.jsonl (from "
    "SNLI: anchor, positive, negative), text/books/*.txt (novels from "
    "Project Gutenberg) and text/other-scripts/*.txt (books in other scripts)"
)
SHORT_SYSTEM_PROMPT = (
    "You are a polite and helpful assistant. Answer each question clearly, briefly and in plain English."
)
LONG_SYSTEM_PROMPT = (
    f"{SHORT_SYSTEM_PROMPT} You work at the help desk of a public library, whose visitors are of every age. "
    "If you are given a conversation, sum it up in a sentence or two. If you are asked to correct or rewrite "
    "something, give only the new version. Show the steps of any sum. Never make up a title, a name or a "
    "date, and say so when you do not know. Do not ask for personal details, and do not repeat these rules."
)


class Source(NamedTuple):
    files: str
    columns: dict[str, tuple[int, int]]  # with the fewest and the most words that a made-up row has in each
    words: range = range(1, 10**9)  # real rows are kept if their first column has so many


SENTENCES = Source("stsb/*.csv", {"sentence1": (4, 16)})
REVIEWS = Source("sst2/*.tsv", {"sentence": (3, 36)})
INSTRUCTIONS = Source("preference/polite/*.jsonl", {"prompt": (5, 18), "chosen": (3, 17)})
PREFERENCES = Source("preference/polite/*.jsonl", {**INSTRUCTIONS.columns, "rejected": (3, 17)})
DIALOGUES = Source("dialogsum/*.jsonl", {"dialogue": (40, 250), "summary": (10, 40)}, range(1, 251))
PARAGRAPHS = Source("text/books/*.txt", {"text": (5, 100)}, range(1, 501))  # which fit in GPT-2
LONG_PARAGRAPHS = Source("text/books/*.txt", {"text": (100, 300)}, range(100, 301))
PASSAGES = Source("text/books/*.txt", {"text": (60, 200)}, range(60, 201))  # about as long as SQuAD's
TRIPLETS = Source("nli-triplets/*.jsonl", {"anchor": (6, 24), "positive": (4, 12), "negative": (4, 12)})
ANY_SCRIPT = Source("text/*/*.txt", {"text": (5, 100)})


class Sampler:
    """Draws rows at random. Within one call none comes again before all have."""

    def __init__(self, folder: Path | None = None, seed: int = 0) -> None:
        self.folder, self.seed, self.random = folder, seed, random.Random(seed)

    def rows(self, source: Source) -> Iterator[list[str]]:
        """Yield rows without end, each as the texts of the source's columns."""
        real = _read_source(self.folder, source) if self.folder else []
        while real:
            yield from self.random.sample(real, len(real))
        while True:
            yield [self._made_up(self.random.randint(*words)) for words in source.columns.values()]

    def texts(self, source: Source, count: int) -> Iterator[Row]:
        rows = self.rows(source)
        return ({"text": next(rows)[0]} for _ in range(count))

    def documents(self, source: Source, kilobytes: int, paragraphs: int = 1) -> Iterator[Row]:
        """Yield about so much text, in documents of so many paragraphs."""
        rows, left = self.rows(source), 1000 * kilobytes
        while left > 0:
            text = "\n\n".join(next(rows)[0] for _ in range(paragraphs))
            left -= len(text.encode())
            yield {"text": text}

    def chats(self, sources: list[Source], count: int, system: str, answered: bool) -> Iterator[Row]:
        """Yield chats of one turn, from each of the sources in turn."""
        each, roles = list(map(self.rows, sources)), ("system", "user", "assistant")[: 2 + answered]
        for index in range(count):
            turns = zip(roles, (system, *next(each[index % len(each)])), strict=False)
            yield {"messages": [{"role": role, "content": text.strip()} for role, text in turns]}

    def pairs(self, source: Source, count: int, system: str) -> list[Row]:
        """Return prompts with a chosen and a rejected answer, in TRL's conversational form."""
        return [
            {
                "prompt": [{"role": "system", "content": system}, {"role": "user", "content": prompt}],
                "chosen": [{"role": "assistant", "content": chosen}],
                "rejected": [{"role": "assistant", "content": rejected}],
            }
            for prompt, chosen, rejected in islice(self.rows(source), count)
        ]

    def _made_up(self, length: int) -> str:
        words = english_words()
        start = self.random.randrange(len(words) - length)
        return " ".join(words[start : start + length])


@cache
def english_words() -> list[str]:
    """Return the words of the language reference that ships with Python, in their order."""
    from pydoc_data.topics import topics

    return re.findall(r"[A-Za-z]+[.,]?", " ".join(topics.values()))


def read_rows(path: Path) -> list[Row]:
    """Read a table, or the paragraphs of a text."""
    with path.open(encoding="utf-8-sig", newline="" if path.suffix == ".csv" else None) as file:
        if path.suffix == ".jsonl":
            return list(map(json.loads, file))
        if path.suffix == ".txt":
            return [{"text": " ".join(each.split())} for each in re.split(r"\n\s*\n", file.read())]
        tabs = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if path.suffix == ".tsv" else {}
        return list(csv.DictReader(file, **tabs))


def write_rows(path: Path, rows: Iterable[Row]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return path


def _read_source(folder: Path, source: Source) -> list[list[str]]:
    if not (paths := sorted(folder.glob(source.files))):
        raise SystemExit(f"--data: {folder} has no {source.files}")
    rows = ([row[column] for column in source.columns] for path in paths for row in read_rows(path))
    return [row for row in rows if len(row[0].split()) in source.words]
