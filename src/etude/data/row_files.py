"""The rows of a run: read, understood by a task, and split. They are held in memory."""

from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from etude.config.keys import Settings
from etude.config.schema import Config
from etude.data.columns import Asked, names_of, unread_texts
from etude.data.data_files import Data, DataFiles
from etude.data.holdout import SPLITS
from etude.data.overlap import HELD_OUT, overlap_warning
from etude.data.remarks import remarks_to
from etude.data.row_holdout import choose_splits
from etude.data.rows import Row, is_blank
from etude.data.sources import Source
from etude.data.tables import read_table
from etude.data.tokenizer import Tokenizer
from etude.digests import value_digest
from etude.errors import DataError
from etude.observer import Observer

Record = TypeVar("Record")
Sources = dict[str, list[Record]]


@dataclass(frozen=True)
class Records(Data, Generic[Record]):
    splits: dict[str, Sources[Record]]
    weights: list[float] | None  # of the training sources

    @property
    def train(self) -> list[Record]:
        return [record for records in self.splits["train"].values() for record in records]

    def describe(self) -> dict[str, Any]:
        return {
            split: {name: {"rows": len(records)} for name, records in sources.items()}
            for split, sources in self.splits.items()
        }

    def headline(self) -> str:
        train, valid, test = (sum(map(len, sources.values())) for sources in self.splits.values())
        tested = f", {test:,} for the test" if test else ""
        return f"{train:,} rows to train on, {valid:,} for validation{tested}"


class RowFiles(DataFiles, Generic[Record]):
    """A task's subclass says what the columns mean."""

    labelled = True
    _lack = "no text or no answer"  # of a row that is left out

    def __init__(self, config: Config, observer: Observer) -> None:
        super().__init__(config.data, observer)
        self._options = config.objective.model_dump()
        self._text = Asked(config.data.text_column, "data.text_column")
        self._label = Asked(config.data.label_column, "data.label_column")
        self._grouping = [config.data.group_column] if config.data.group_column else []

    @abstractmethod
    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[Sequence[Record | None], Settings]:
        """For the rows of every split, the first `given` from data.train: a record each, or None for one to
        leave out; and the settings that would read them in the same way."""

    @abstractmethod
    def _texts(self, record: Record) -> Sequence[str]: ...

    def _stratum(self, record: Record) -> Hashable:
        """Rows with the same one are held out in proportion."""
        return None

    def _read(self, path: Path) -> Iterator[Row]:
        return read_table(path)

    def under(self, config: Config) -> "RowFiles[Record]":
        return type(self)(config, self._observer)

    def found_settings(self) -> Settings:
        return self._understood[1]

    def train_bytes(self) -> int:
        return sum(len(text.encode()) for text in self._tokenizer_sample())

    def tokenize(self, tokenizer: Tokenizer) -> Records[Record]:
        weights = [source.weight for source in self._sources["train"] if source.weight]
        return Records(tokenizer, self._understood[0], weights or None)

    def _tokenizer_sample(self) -> Iterator[str]:
        return (
            t for records in self._understood[0]["train"].values() for r in records for t in self._texts(r)
        )

    def _sample_key(self) -> Any:
        return value_digest(list(self._tokenizer_sample()))

    @property
    def _given(self) -> list[tuple[str, Source]]:
        return [(split, source) for split in SPLITS for source in self._sources.get(split, ())]

    @cached_property
    def _tables(self) -> list[list[Row]]:
        with remarks_to(self._observer):
            tables = [[row for path in source.files for row in self._read(path)] for _, source in self._given]
        for (_, source), rows in zip(self._given, tables, strict=True):
            if not rows:
                raise DataError(f"{source.path} holds no rows.")
        return tables

    @cached_property
    def _understood(self) -> tuple[dict[str, Sources[Record]], Settings]:
        splits: dict[str, Sources[Record]] = {"train": {}, "valid": {}, "test": {}}
        given, tables = self._given, self._tables
        every = [row for rows in tables for row in rows]
        with remarks_to(self._observer):
            records, settings = self._interpret(every, sum(map(len, tables[: len(self._sources["train"])])))
        read = [name for key, value in settings.items() if key.endswith("column") for name in names_of(value)]
        if not (self._text.names or self.of_audio) and (unread := unread_texts(every, read)):
            self._observer.warn(
                f"the model will not see the text in {every[0].named(*unread)}; data.text_column chooses"
            )
        remaining, pooled = iter(records), list[tuple[str, Row, Record]]()
        placed: dict[str, list[tuple[Row, Record]]] = {split: [] for split in SPLITS}
        for (split, source), rows in zip(given, tables, strict=True):
            kept = self._usable(source.path, list(zip(rows, remaining, strict=False)))
            splits[split][source.name] = [] if split == "train" else [record for _, record in kept]
            placed[split] += [] if split == "train" else kept
            pooled += [(source.name, row, record) for row, record in kept if split == "train"]
        for (name, row, record), split in zip(pooled, self._held_out(pooled), strict=True):
            splits[split].setdefault(name, []).append(record)
            placed[split].append((row, record))
        self._warn_of_repeats(placed)
        del self._tables  # only the records need to stay in memory
        return splits, settings

    def _warn_of_repeats(self, placed: dict[str, list[tuple[Row, Record]]]) -> None:
        def said(record: Record) -> tuple[str, ...]:
            return tuple(text.strip() for text in self._texts(record))

        trained = {said(record) for _, record in placed["train"]}
        for split in HELD_OUT:
            if repeats := [row for row, record in placed[split] if said(record) in trained]:
                things = "recordings" if self.of_audio else "rows"
                self._observer.warn(
                    overlap_warning(split, len(repeats), len(placed[split]), things, repeats[0].place)
                )

    def _usable(self, path: str, rows: list[tuple[Row, Record | None]]) -> list[tuple[Row, Record]]:
        unusable = [row for row, record in rows if record is None]
        if len(unusable) == len(rows):
            given = "a recording" if self.of_audio else "a text"
            raise DataError(f"{path} has no row with both {given} and an answer.")
        if unusable:
            self._observer.warn(
                f"left out {len(unusable):,} row(s) with {self._lack}, such as {unusable[0].place}"
            )
        return [(row, record) for row, record in rows if record is not None]

    def _held_out(self, rows: list[tuple[str, Row, Record]]) -> list[str]:
        """Without a group column, rows with the same text are a group: a repeat would flatter the scores."""
        column = self._config.group_column
        groups = [_group(row, column) if column else "\0".join(self._texts(r)) for _, row, r in rows]
        strata = [(name, None if column else self._stratum(record)) for name, _, record in rows]
        splits = choose_splits(groups, strata, self._fractions, self._config.split_seed)
        for split, fraction in self._fractions.items():
            if fraction != 0 and split not in splits:
                raise DataError(
                    f"data.train has too few {'groups' if column else 'different rows'} to hold some out. "
                    f"Give data.{split} a file of its own, or set data.{split}=0."
                )
        return splits


def _group(row: Row, column: str) -> str:
    if is_blank(value := row.value(column, "data.group_column")):
        raise row.error(f"{column!r} is empty, so the row belongs to no group")
    return str(value).strip()
