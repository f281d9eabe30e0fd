"""All the text of a run: found, split, tokenized and cached."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.config.fields import settled
from etude.config.schema import DataConfig, SourceConfig, TokenizerConfig
from etude.data.cache import Cache
from etude.data.demo import demo_text
from etude.data.documents import Reading
from etude.data.new_tokenizers import train_byte_level_bpe, train_wordpiece
from etude.data.sources import Source, find_sources
from etude.data.text_source import TextSource
from etude.data.token_source import TokenSource
from etude.data.tokenizer import PIPELINE_FILE, Tokenizer
from etude.data.view import TokenView
from etude.errors import ConfigError, DataError
from etude.files import write_files
from etude.observer import Observer

_TOKENIZER_SAMPLE_CHARS = 2**26
_NOTHING_HELD_OUT = {"valid": 0.0, "test": 0.0}


@dataclass(frozen=True)
class Corpus:
    """Each split by source. A source with nothing in a split is absent from it."""

    tokenizer: Tokenizer
    train: dict[str, TokenView]
    valid: dict[str, TokenView]
    test: dict[str, TokenView]
    weights: list[float] | None  # of the training sources

    @property
    def train_tokens(self) -> int:
        return sum(len(view) for view in self.train.values())

    def describe(self) -> dict[str, Any]:
        return {
            split: {
                name: {
                    "tokens": len(view),
                    "stores": sorted({str(part.store.prefix) for part in view.stretches}),
                }
                for name, view in views.items()
            }
            for split, views in (("train", self.train), ("valid", self.valid), ("test", self.test))
        }


class RawCorpus:
    """The files that the `data` section names. Making one finds and hashes them, and no more."""

    def __init__(self, config: DataConfig, observer: Observer, called: str | None = None) -> None:
        """`called` names the data in messages, where it did not come from a key."""
        self._config, self._observer = config, observer
        self._cache = Cache(config.cache)
        held_out = {"valid": config.valid, "test": config.test or 0.0}
        self._fractions = {split: 0.0 if isinstance(v, list) else v for split, v in held_out.items()}
        if sum(fraction or 0 for fraction in self._fractions.values()) >= 1:
            raise ConfigError("data.valid and data.test together leave nothing to train on.")
        found = {
            split: find_sources(configs, f"data.{split}", self._cache, observer)
            for split, configs in held_out.items()
            if isinstance(configs, list)
        }
        taken = {file.resolve() for sources in found.values() for source in sources for file in source.files}
        train = config.train or [SourceConfig(path=str(demo_text(self._cache)))]
        found["train"] = find_sources(train, called or "data.train", self._cache, observer, taken)
        self._splits = {split: [self._open(source, split) for source in found[split]] for split in found}
        self._train = self._splits["train"]
        if config.group_column and len(self._train) > 1:
            observer.warn(
                "each source is split on its own, so a group that spans sources may be on both sides"
            )

    @property
    def name(self) -> str:
        return self._train[0].source.name if len(self._train) == 1 else "mix"

    def fingerprints(self) -> dict[str, Any]:
        """For each `data` key that names files, what they hold, wherever they are."""
        return {
            f"data.{split}": [[part.source.digest, part.source.weight] for part in parts]
            for split, parts in self._splits.items()
        }

    def bundled_tokenizer(self) -> Path | None:
        """The tokenizer saved beside tokenized training data, which cannot be used without one."""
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
        return sum(part.size["bytes"] for part in self._train_texts)

    def train_tokenizer(self, config: TokenizerConfig) -> Tokenizer:
        def build(folder: Path) -> None:
            if config.kind == "bpe":
                tokenizer = train_byte_level_bpe(self._tokenizer_sample, settled(config.vocab_size))
            else:
                tokenizer = train_wordpiece(
                    self._tokenizer_sample, settled(config.vocab_size), config.lowercase
                )
            write_files(folder, tokenizer.files())

        texts = [[part.key, part.source.weight] for part in self._train_texts]
        key = [config.kind, config.vocab_size, config.lowercase, texts]
        self.train_bytes()  # a faulty file is reported from here, not from inside the trainer's threads
        return Tokenizer.load(self._cache.entry("tokenizers", key, build))

    def tokenize(self, tokenizer: Tokenizer) -> Corpus:
        views: dict[str, dict[str, TokenView]] = {"train": {}, "valid": {}, "test": {}}
        for given_as, parts in self._splits.items():
            for part in parts:
                for split, view in part.views(tokenizer).items():
                    if len(view):
                        views[split if given_as == "train" else given_as][part.source.name] = view
                if part.source.name not in views[given_as]:
                    raise DataError(f"{part.source.path} gives no tokens with this tokenizer.")
        self._check_held_out(views)
        weights = [part.source.weight for part in self._train if part.source.weight]
        return Corpus(tokenizer, views["train"], views["valid"], views["test"], weights or None)

    @property
    def _train_texts(self) -> list[TextSource]:
        return [part for part in self._train if isinstance(part, TextSource)]

    def _open(self, source: Source, split: str) -> TextSource | TokenSource:
        config = self._config
        fractions = self._fractions if split == "train" else _NOTHING_HELD_OUT
        if source.tokenized:
            return TokenSource(source, fractions, config.split_seed, self._cache)
        reading = Reading(
            config.text_column, config.group_column if split == "train" else None, config.documents
        )
        return TextSource(source, reading, fractions, config.split_seed, self._cache, self._observer)

    def _tokenizer_sample(self) -> Iterator[str]:
        """Training text only, spread evenly over each source, up to that source's share of the limit."""
        shares = [part.source.weight or part.size["characters"] for part in self._train_texts]
        for part, share in zip(self._train_texts, shares, strict=True):
            rate = _TOKENIZER_SAMPLE_CHARS * share / sum(shares) / part.size["characters"]
            seen = taken = 0
            for span in part.spans("Learning tokens from"):
                if span.split == "train":
                    if taken <= rate * seen:
                        taken += len(span.text)
                        yield span.text
                    seen += len(span.text)

    def _check_held_out(self, views: Mapping[str, Mapping[str, TokenView]]) -> None:
        for split, fraction in self._fractions.items():
            if fraction != 0 and not views[split]:
                lack = "few groups" if self._config.group_column else "little text"
                raise DataError(
                    f"data.train has too {lack} to hold some out. Give data.{split} files of "
                    f"its own, or set data.{split}=0."
                )
