"""A dataset of running text: its sources are found, split, tokenized and cached.

It can also be read as sentences, which are sampled and grouped by word lists, as debiasing needs.
"""

import hashlib
import heapq
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from etude.config.schema import Config, DataConfig, SourceConfig
from etude.data.dataset import Dataset, DatasetBuilder
from etude.data.io.cache import Cache
from etude.data.io.sources import Source
from etude.data.io.text_files import numbered_lines, open_text
from etude.data.io.workers import Workers
from etude.data.splits import TRAIN, Overlap, SplitFile, SplitRanges, hash_group
from etude.data.text.pieces import ReadOptions
from etude.data.text.sample import SampledSource, TokenizerSample
from etude.data.text.shards import READ_PER_PROCESS
from etude.data.text.sources import TextSource, TokenSource
from etude.data.text.split import DocumentSplitter
from etude.data.text.token_store import TokenView, store_files
from etude.data.text.tokenizer import PIPELINE_FILE, Tokenizer
from etude.data.text.tokenizing import ShardTokenizer
from etude.errors import ConfigError, DataError
from etude.utils.files import SPLIT_FILE, read_json, value_digest, write_json, write_text
from etude.utils.logging import logger

_DEMO_FILE = "python-reference.jsonl"
_MIN_REPEAT_CHARS = 40  # shorter paragraphs, such as headings, recur by nature

_MAX_REPEATED_SHARE = 0.25  # the share of held-out passages beyond which a file is taken to repeat itself
_SENTENCE_END = re.compile(
    r"""(?<!\bMr)(?<!\bMs)(?<!\bDr)(?<!\bSt)(?<!\bMrs)[.?!…]+["'”’)\]_]*(?=\s)|[。？！]|\n\s*\n"""
)
_MAX_PENDING_CHARS = 2**16  # text with no end of sentence is not kept waiting for one

_LETTER = r"[^\W_]"  # plain text marks italics with underscores
_WORD = re.compile(f"{_LETTER}+")
_MIN_WORDS, _MAX_WORDS = 2, 128


@dataclass(frozen=True)
class TextDataset(Dataset):
    """The tokens of each split, by source. A source with nothing in a split is absent from it."""

    train: dict[str, TokenView]
    valid: dict[str, TokenView]
    test: dict[str, TokenView]

    @property
    def train_tokens(self) -> int:
        """The number of training tokens in all sources together."""
        return sum(self.train_sizes().values())

    def train_sizes(self) -> dict[str, int]:
        return {name: len(view) for name, view in self.train.items()}

    def headline(self) -> str:
        held_out = sum(len(view) for view in self.valid.values())
        return f"{self.train_tokens:,} tokens to train on, {held_out:,} for validation"

    def files_in_use(self, config: DataConfig) -> list[Path]:
        views = [*self.train.values(), *self.valid.values(), *self.test.values()]
        return [path for view in views for prefix in _store_prefixes(view) for path in store_files(prefix)]

    def describe(self) -> dict[str, Any]:
        return {
            split: {
                name: {
                    "tokens": len(view),
                    "stores": list(map(str, _store_prefixes(view))),
                }
                for name, view in views.items()
            }
            for split, views in (("train", self.train), ("valid", self.valid), ("test", self.test))
        }


def _store_prefixes(view: TokenView) -> list[Path]:
    """Return the prefix of each store that a view reads, in order."""
    return [store.prefix for store in dict.fromkeys(part.store for part in view.slices)]


class TextDatasetBuilder(DatasetBuilder):
    """Builds a `TextDataset` from text files, tables with a column of text, and token stores."""

    _readers: dict[str, list[TextSource | TokenSource]]  # by the split that they are given as
    _surveyed: bool

    def __init__(self, config: DataConfig, display_name: str | None = None) -> None:
        super().__init__(config, display_name)
        self._open_sources()

    def with_config(self, config: Config) -> "TextDatasetBuilder":
        self._config = config.data
        self._open_sources()
        return self

    @cached_property
    def split(self) -> SplitFile:
        return SplitFile(self._split_folder / SPLIT_FILE, self._split_summary["digest"])

    def bundled_tokenizer(self) -> Path | None:
        for part in self._train:
            if isinstance(part, TokenSource):
                folder = part.source.files[0].parent
                if not (folder / PIPELINE_FILE).is_file():
                    raise ConfigError(
                        f"{part.source.path} is tokenized already. Set tokenizer.pretrained to the "
                        "tokenizer that made it."
                    )
                return folder
        return None

    def train_bytes(self) -> int:
        self._survey()
        return sum(part.bytes for part in self._train_texts)

    def tokenize(self, tokenizer: Tokenizer) -> TextDataset:
        views: dict[str, dict[str, TokenView]] = {"train": {}, "valid": {}, "test": {}}
        tokenized = self._tokenize_texts(tokenizer)
        for given_as, parts in self._readers.items():
            for part in parts:
                own = (
                    part.views(self._ranges(part), tokenizer)
                    if isinstance(part, TokenSource)
                    else tokenized[part]
                )
                for split, view in own.items():
                    if len(view):
                        views[split if given_as == "train" else given_as][part.source.name] = view
                if part.source.name not in views[given_as]:
                    if (self._ranges(part)[:, 1] != TRAIN).all():
                        raise self._all_held_out_error(part.source)
                    raise DataError(f"{part.source.path} gives no tokens with this tokenizer.")
        self._check_held_out(views)
        self._warn_of_repeats()
        weights = [part.source.weight for part in self._train if part.source.weight is not None]
        return TextDataset(tokenizer, **views, split=self.split, weights=weights or None)

    def _tokenize_texts(self, tokenizer: Tokenizer) -> dict[TextSource, dict[str, TokenView]]:
        """Tokenize all sources of raw text together, so that even many small ones keep the workers busy."""
        self._survey()
        texts = [part for parts in self._readers.values() for part in parts if isinstance(part, TextSource)]
        for part in texts:
            part.log_remarks()
        shards = [(part.source.name, part.placed(self._ranges(part))) for part in texts]
        writer = ShardTokenizer(
            tokenizer, self._config.special_tokens, self._workers, self._trained_tokenizer
        )
        return dict(zip(texts, writer.views(shards), strict=True))

    def _survey(self) -> None:
        """Survey all sources together, unless that has been done."""
        if not self._surveyed:
            parts = [part for parts in self._readers.values() for part in parts]
            self._workers.run((job for part in parts for job in part.survey_jobs), READ_PER_PROCESS)
            self._surveyed = all(part.length for part in parts)  # which raises for an empty one

    def _open_sources(self) -> None:
        self._workers, self._surveyed = Workers(self._cache, self._config.workers), False
        self._readers = {
            split: [self._open(source, split) for source in sources]
            for split, sources in self._sources.items()
        }
        self._train = self._readers["train"]
        self._train_texts = [part for part in self._train if isinstance(part, TextSource)]

    def _open(self, source: Source, split: str) -> TextSource | TokenSource:
        config = self._config
        if source.tokenized:
            if config.group_column and split == "train":
                raise ConfigError(f"data.group_column needs a table, but {source.path} is a token store.")
            if config.limit:
                raise ConfigError(
                    f"data.limit counts rows of text, but {source.path} is a token store, which needs no "
                    "preparing. train.steps gives a quick trial."
                )
            return TokenSource(source, self._workers)
        if isinstance(config.text_column, list):
            raise ConfigError("data.text_column names several columns, but this recipe reads one text a row.")
        options = ReadOptions(
            config.text_column or "text",
            config.group_column if split == "train" else None,
            config.documents,
            None if split == "train" and not config.train else config.encoding,  # the demo text is UTF-8
        )
        return TextSource(source, options, self._workers, config.limit)

    @cached_property
    def _split_folder(self) -> Path:
        """The cache entry with the record of the split, and the ranges of each training source."""
        self._survey()
        surveys = {split: [part.key for part in parts] for split, parts in self._readers.items()}
        earlier = self._earlier and [self._earlier.digest, self._released, self._kept_splits]
        inputs = [surveys, self._fractions, self._config.split_seed, earlier, self._by_position]
        return self._cache.entry("records", inputs, self._write_split)

    def _write_split(self, folder: Path) -> None:
        column = self._config.group_column
        splitter = DocumentSplitter(
            self._fractions,
            self._config.split_seed,
            hash_group(column) if column else None,
            self._earlier_record(),
            self._released,
            self._by_position,
        )
        split = splitter.split(self._train, self._readers)
        for index, ranges in enumerate(split.ranges):
            np.save(folder / f"runs-{index}.npy", ranges)
        split.record.save(folder / SPLIT_FILE)
        digest = SplitFile.at(folder / SPLIT_FILE).digest
        summary = {"digest": digest, "copies": split.copies, "repeated": split.repeated}
        write_json(folder / "split.json", summary)

    @cached_property
    def _split_summary(self) -> dict[str, Any]:
        return read_json(self._split_folder / "split.json")

    def _ranges(self, part: TextSource | TokenSource) -> SplitRanges:
        """Return a source's split. One that is given as held-out data is a single range, marked `TRAIN`."""
        if part not in self._train:
            return np.array([[part.length, TRAIN]])
        return np.load(self._split_folder / f"runs-{self._train.index(part)}.npy")

    def _default_source(self) -> SourceConfig:
        return SourceConfig(path=str(write_demo_text(self._cache)))

    @cached_property
    def _sample(self) -> TokenizerSample:
        sources = [
            SampledSource(part.source.name, part.source.weight, part.placed(self._ranges(part)))
            for part in self._train_texts
        ]
        return TokenizerSample.choose(sources, self._workers)

    def _sample_key(self) -> Any:
        return self._sample.key

    def _tokenizer_sample(self) -> Iterator[str]:
        return self._sample.texts()

    def _warn_of_repeats(self) -> None:
        Overlap(*self._split_summary["copies"]).warn("documents")
        for part, share in zip(self._train, self._split_summary["repeated"], strict=True):
            if share > _MAX_REPEATED_SHARE:
                logger.warning(
                    f"{part.source.name} repeats itself: about {share:.0%} of the passages held out of it "
                    "are in its training text too, so the scores will flatter the model. If it is a list of "
                    "texts, data.documents=line or paragraph keeps equal ones on one side"
                )

    def _check_held_out(self, views: Mapping[str, Mapping[str, TokenView]]) -> None:
        for split, fraction in self._fractions.items():
            if fraction == 0 or views[split]:
                continue
            if fraction is None and not self._config.group_column and self._train[0].length > 1:
                logger.warning(
                    "there is no validation, since every document of data.train is equal to one that is "
                    "trained on. data.valid can name a file of other text"
                )
            else:
                lack = "few groups" if self._config.group_column else "little text"
                raise self._too_small_error(split, lack)


def write_demo_text(cache: Cache) -> Path:
    """Cache the text to train on when none is given, Python's language reference, and return its path."""
    from pydoc_data.topics import topics

    # Topics quote each other at length, which would put training text into the validation split.
    seen: set[str] = set()
    rows = []
    for topic in sorted(topics.values(), key=len):
        paragraphs = [paragraph for paragraph in topic.split("\n\n") if paragraph.strip() not in seen]
        long = {paragraph.strip() for paragraph in paragraphs if len(paragraph) >= _MIN_REPEAT_CHARS}
        if long:
            rows.append(json.dumps({"text": "\n\n".join(paragraphs)}) + "\n")
        seen |= long
    text = "".join(rows)
    folder = cache.entry("demo", value_digest(text), lambda to: write_text(to / _DEMO_FILE, text))
    return folder / _DEMO_FILE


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
