"""All the text of a run: found, split, tokenized and cached."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.config.schema import DataConfig, SourceConfig
from etude.data.data_files import Data, DataFiles
from etude.data.demo import demo_text
from etude.data.documents import Reading
from etude.data.overlap import HELD_OUT, Survey, count_repeats, overlap_warning
from etude.data.sources import Source
from etude.data.store import store_files
from etude.data.text_source import TextSource
from etude.data.token_source import TokenSource
from etude.data.tokenizer import PIPELINE_FILE, Tokenizer
from etude.data.view import TokenView
from etude.errors import ConfigError, DataError
from etude.json_files import read_json, write_json
from etude.observer import Observer

_TOKENIZER_SAMPLE_CHARS = 2**26
_NOTHING_HELD_OUT = {"valid": 0.0, "test": 0.0}


@dataclass(frozen=True)
class Corpus(Data):
    """Each split by source. A source with nothing in a split is absent from it."""

    train: dict[str, TokenView]
    valid: dict[str, TokenView]
    test: dict[str, TokenView]
    weights: list[float] | None  # of the training sources

    @property
    def train_tokens(self) -> int:
        return sum(len(view) for view in self.train.values())

    def headline(self) -> str:
        held_out = sum(len(view) for view in self.valid.values())
        return f"{self.train_tokens:,} tokens to train on, {held_out:,} for validation"

    def read_in_place(self, config: DataConfig) -> list[Path]:
        views = [*self.train.values(), *self.valid.values(), *self.test.values()]
        prefixes = {part.store.prefix for view in views for part in view.stretches}
        return [path for prefix in prefixes for path in store_files(prefix)]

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


class RawCorpus(DataFiles):
    def __init__(self, config: DataConfig, observer: Observer, called: str | None = None) -> None:
        super().__init__(config, observer, called)
        self._splits = {
            split: [self._open(source, split) for source in sources]
            for split, sources in self._sources.items()
        }
        self._train = self._splits["train"]
        if config.group_column and len(self._train) > 1:
            observer.warn(
                "each source is split on its own, so a group that spans sources may be on both sides"
            )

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
        self._warn_of_repeats()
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
        if isinstance(config.text_column, list):
            raise ConfigError("data.text_column names several columns, but this recipe reads one text a row.")
        reading = Reading(
            config.text_column or "text", config.group_column if split == "train" else None, config.documents
        )
        return TextSource(source, reading, fractions, config.split_seed, self._cache, self._observer)

    def _default_source(self) -> SourceConfig:
        return SourceConfig(path=str(demo_text(self._cache)))

    def _sample_key(self) -> Any:
        return [[part.key, part.source.weight] for part in self._train_texts]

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

    def _warn_of_repeats(self) -> None:
        surveys = [
            Survey(part.survey, given_as)
            for given_as, parts in self._splits.items()
            for part in parts
            if isinstance(part, TextSource)
        ]

        def compare(folder: Path) -> None:
            write_json(folder / "repeats.json", {split: count_repeats(surveys, split) for split in HELD_OUT})

        if self._train_texts:
            entry = self._cache.entry(
                "repeats", [[own.folder.name, own.given_as] for own in surveys], compare
            )
            for split, (repeats, total) in read_json(entry / "repeats.json").items():
                if repeats:
                    self._observer.warn(overlap_warning(split, repeats, total, "documents"))

    def _check_held_out(self, views: Mapping[str, Mapping[str, TokenView]]) -> None:
        for split, fraction in self._fractions.items():
            if fraction != 0 and not views[split]:
                lack = "few groups" if self._config.group_column else "little text"
                raise DataError(
                    f"data.train has too {lack} to hold some out. Give data.{split} files of "
                    f"its own, or set data.{split}=0."
                )
