"""What a run needs of its data, whether that is text or labelled rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etude.config.schema import Config, DataConfig, SourceConfig, TokenizerConfig
from etude.config.settings import Settings
from etude.data.io.cache import Cache
from etude.data.io.downloads import set_download_cache
from etude.data.io.sources import Source, find_sources
from etude.data.splits import SPLITS, SplitFile, SplitRecord
from etude.data.text.tokenizer import Tokenizer, alphabet_size, train_byte_level_bpe, train_wordpiece
from etude.errors import ConfigError, DataError
from etude.utils.files import read_json, write_files, write_json


@dataclass(frozen=True)
class Dataset(ABC):
    """Split, and ready for an objective."""

    tokenizer: Tokenizer
    split: SplitFile = field(kw_only=True)

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Figures for each split and source."""

    @abstractmethod
    def headline(self) -> str: ...

    def files_in_use(self, config: DataConfig) -> list[Path]:
        """The files that training goes on reading."""
        return []


class DatasetBuilder(ABC):
    """The files that the `data` section names. Making one finds and hashes them, and no more."""

    is_audio = False
    labelled = False

    def __init__(self, config: DataConfig, called: str | None = None) -> None:
        """`called` names the data in messages, where it did not come from a key."""
        self._config = config
        self._cache = Cache(config.cache)
        set_download_cache(self._cache)
        held_out = {"valid": config.valid, "test": config.test or 0.0}
        self._fractions = {split: 0.0 if isinstance(v, list) else v for split, v in held_out.items()}
        if sum(fraction or 0 for fraction in self._fractions.values()) >= 1:
            raise ConfigError("data.valid and data.test together leave nothing to train on.")
        self._earlier: SplitFile | None = None
        self._kept_splits: list[int] | None = None
        self._by_position = False
        self._sources: dict[str, list[Source]] = {
            split: find_sources(configs, f"data.{split}", self._cache, (), self.is_audio, config.encoding)
            for split, configs in held_out.items()
            if isinstance(configs, list)
        }
        taken = {
            file.resolve() for part in self._sources.values() for source in part for file in source.files
        }
        train = config.train or [self._default_source()]
        self._sources["train"] = find_sources(
            train, called or "data.train", self._cache, taken, self.is_audio, config.encoding
        )

    @property
    def name(self) -> str:
        return self._sources["train"][0].name if len(self._sources["train"]) == 1 else "mix"

    def fingerprints(self) -> dict[str, Any]:
        """For each `data` key that names files, what they hold, wherever they are."""
        return {
            f"data.{split}": [[source.digest, source.weight] for source in sources]
            for split, sources in self._sources.items()
        }

    @abstractmethod
    def with_config(self, config: Config) -> "DatasetBuilder":
        """The same files, read as a run's stored settings say."""

    @property
    def draws_held_out_data(self) -> bool:
        """Whether any validation or test data is taken out of `data.train`."""
        return any(fraction != 0 for fraction in self._fractions.values())

    def keep_split(self, earlier: SplitFile | None, only: list[int] | None = None) -> None:
        """Keep the data on this record on its side, and draw only for the rest. Call it before reading.

        `only` names the splits to keep, where the others are to be drawn again.
        """
        self._earlier, self._kept_splits = earlier, only

    def split_by_position(self) -> None:
        """Split as a run of format 1 did, which has no record: equal documents may fall on both sides."""
        self._by_position = True

    @property
    @abstractmethod
    def split(self) -> SplitFile:
        """The record of this data's split, with all that was on the earlier record too."""

    def inferred_settings(self) -> Settings:
        """What the files show about keys that the user left out. A new run stores these."""
        return {}

    def bundled_tokenizer(self) -> Path | None:
        """One without which the data cannot be used."""
        return None

    def load_tokenizer(self, folder: Path) -> Tokenizer:
        """That of a run or a checkpoint."""
        return Tokenizer.load(folder)

    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        """The tokenizer of a new run, with whatever this kind of data needs of it."""
        return tokenizer

    def alphabet_size(self, kind: str) -> int:
        def count(folder: Path) -> None:
            write_json(folder / "alphabet.json", {"size": alphabet_size(self._tokenizer_sample, kind)})

        entry = self._cache.entry("alphabets", [kind, self._sample_key()], count)
        return read_json(entry / "alphabet.json")["size"]

    def train_tokenizer(self, config: TokenizerConfig) -> Tokenizer:
        def build(folder: Path) -> None:
            assert config.vocab_size is not None
            if config.kind == "bpe":
                tokenizer = train_byte_level_bpe(self._tokenizer_sample, config.vocab_size)
            else:
                tokenizer = train_wordpiece(self._tokenizer_sample, config.vocab_size, config.lowercase)
            write_files(folder, tokenizer.files())

        key = [config.kind, config.vocab_size, config.lowercase, self._sample_key()]
        self.train_bytes()  # a faulty file is reported from here, not from inside the trainer's threads
        return Tokenizer.load(self._cache.entry("tokenizers", key, build))

    @abstractmethod
    def train_bytes(self) -> int: ...

    @abstractmethod
    def tokenize(self, tokenizer: Tokenizer) -> Dataset: ...

    @abstractmethod
    def _tokenizer_sample(self) -> Iterator[str]:
        """Training text only."""

    @abstractmethod
    def _sample_key(self) -> Any:
        """All that the sample depends on."""

    def _earlier_record(self) -> SplitRecord:
        record = self._earlier.read() if self._earlier else SplitRecord()
        return record if self._kept_splits is None else record.only(self._kept_splits)

    @property
    def _released(self) -> list[int]:
        """The splits whose earlier data goes back to training, since the user set them to 0 or to files."""
        unset = ["test"] if self._config.test is None else []
        return [
            SPLITS.index(split) for split, own in self._fractions.items() if own == 0 and split not in unset
        ]

    def _too_small_error(self, split: str, lack: str) -> DataError:
        """`lack` says what the data has too little of."""
        cause = f"data.train has too {lack}"
        if self._earlier:
            cause += " that the model has not been trained on"
        return DataError(
            f"{cause} to hold some out. Give data.{split} a file of its own, or set data.{split}=0."
        )

    def _all_held_out_error(self, source: Source) -> DataError:
        return DataError(
            f"All of {source.path} is held out already, so none of it is left to train on. "
            "Take it out of data.train."
        )

    def _default_source(self) -> SourceConfig:
        raise ConfigError("This recipe learns from your rows. Name them with data.train=FILE.")
