"""The rows of a run: read, understood by a task, and split. They are held in memory."""

import hashlib
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from etude.config.schema import Config
from etude.config.settings import Settings
from etude.data.dataset import Dataset, DatasetBuilder
from etude.data.io.columns import ColumnChoice, find_unread_texts, to_name_list
from etude.data.io.rows import Row, is_blank, logging_remarks
from etude.data.io.sources import Source
from etude.data.io.tables import load_rows, read_table
from etude.data.labelled.heads import SavedHead
from etude.data.splits import (
    HELD_OUT,
    LEFT_OUT,
    SPLITS,
    UNSEEN,
    Keys,
    Overlap,
    SplitFile,
    SplitIds,
    SplitRecord,
    can_drop_overlap,
    draw_row_splits,
    hash_group,
)
from etude.data.text.tokenizer import Tokenizer
from etude.errors import DataError
from etude.utils.files import SPLIT_FILE, value_digest
from etude.utils.logging import logger

Record = TypeVar("Record")
Sources = dict[str, list[Record]]


@dataclass(frozen=True)
class RowDataset(Dataset, Generic[Record]):
    has_rows = True

    splits: dict[str, Sources[Record]]

    @property
    def train(self) -> list[Record]:
        return [record for records in self.splits["train"].values() for record in records]

    def train_sizes(self) -> dict[str, int]:
        return {name: len(records) for name, records in self.splits["train"].items()}

    def describe(self) -> dict[str, Any]:
        return {
            split: {name: {"rows": len(records)} for name, records in sources.items()}
            for split, sources in self.splits.items()
        }

    def headline(self) -> str:
        train, valid, test = (sum(map(len, sources.values())) for sources in self.splits.values())
        tested = f", {test:,} for the test" if test else ""
        return f"{train:,} rows to train on, {valid:,} for validation{tested}"


class RowDatasetBuilder(DatasetBuilder, Generic[Record]):
    """A task's subclass says what the columns mean."""

    has_rows = True
    labelled = True
    _lack = "no text or no answer"  # of a row that is left out

    def __init__(self, config: Config) -> None:
        super().__init__(config.data)
        self._options = config.objective.model_dump()
        self._text = ColumnChoice(config.data.text_column, "data.text_column")
        self._label = ColumnChoice(config.data.label_column, "data.label_column")
        self._grouping = [config.data.group_column] if config.data.group_column else []
        self._head: SavedHead | None = None

    def start_from(self, head: SavedHead | None) -> None:
        """Read the labels as those of the starting model's head, where they are. Call it before reading."""
        self._head = head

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
        return read_table(path, self._config.encoding)

    def with_config(self, config: Config) -> "RowDatasetBuilder[Record]":
        return type(self)(config)

    def inferred_settings(self) -> Settings:
        return self._understood[1]

    def train_bytes(self) -> int:
        return sum(len(text.encode()) for text in self._tokenizer_sample())

    def tokenize(self, tokenizer: Tokenizer) -> RowDataset[Record]:
        weights = [source.weight for source in self._sources["train"] if source.weight]
        return RowDataset(tokenizer, self._understood[0], weights=weights or None, split=self.split)

    @cached_property
    def split(self) -> SplitFile:
        stored = self._understood[2].to_bytes()
        folder = self._cache.entry(
            "records", hashlib.sha256(stored).hexdigest(), lambda to: (to / SPLIT_FILE).write_bytes(stored)
        )
        return SplitFile.at(folder / SPLIT_FILE)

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
        with logging_remarks():
            tables = [
                load_rows(row for path in source.files for row in self._read(path))
                for _, source in self._given
            ]
        for (_, source), rows in zip(self._given, tables, strict=True):
            if not rows:
                raise DataError(f"{source.path} holds no rows.")
        return tables

    @cached_property
    def _understood(self) -> tuple[dict[str, Sources[Record]], Settings, SplitRecord]:
        splits: dict[str, Sources[Record]] = {"train": {}, "valid": {}, "test": {}}
        given, tables = self._given, self._tables
        every = [row for rows in tables for row in rows]
        with logging_remarks():
            records, settings = self._interpret(every, sum(map(len, tables[: len(self._sources["train"])])))
        read = [
            name for key, value in settings.items() if key.endswith("column") for name in to_name_list(value)
        ]
        if not (self._text.names or self.is_audio) and (unread := find_unread_texts(every, read)):
            logger.warning(
                f"the model will not see the text in {every[0].format_columns(*unread)}; "
                "data.text_column chooses"
            )
        remaining, pooled = iter(records), list[tuple[str, Row, Record]]()
        placed: dict[str, list[tuple[Row, Record]]] = {split: [] for split in SPLITS}
        for (split, source), rows in zip(given, tables, strict=True):
            kept = self._usable(source.path, list(zip(rows, remaining, strict=False)))
            splits[split][source.name] = [] if split == "train" else [record for _, record in kept]
            placed[split] += [] if split == "train" else kept
            pooled += [(source.name, row, record) for row, record in kept if split == "train"]
        in_file = {split: self._text_keys([record for _, record in placed[split]]) for split in HELD_OUT}
        sides, split_record = self._split_rows(pooled, np.concatenate(list(in_file.values())))
        for (name, row, record), side in zip(pooled, sides, strict=True):
            if side != LEFT_OUT:
                splits[SPLITS[side]].setdefault(name, []).append(record)
                placed[SPLITS[side]].append((row, record))
        for source in self._sources["train"]:
            if not splits["train"][source.name]:
                raise self._all_held_out_error(source)
        self._warn_of_copies(placed, split_record, int((sides == LEFT_OUT).sum()))
        del self._tables  # only the records need to stay in memory
        return splits, settings, split_record.with_held_out(in_file)

    def _warn_of_copies(
        self, placed: dict[str, list[tuple[Row, Record]]], split_record: SplitRecord, left_out: int
    ) -> None:
        counts, examples = {}, {}
        for split in HELD_OUT:
            trained = split_record.trained_on(self._text_keys([record for _, record in placed[split]]))
            counts[split] = int(trained.sum()), len(trained)
            if trained.any():
                examples[split] = placed[split][int(trained.argmax())][0].place
        Overlap(left_out, counts).warn("recordings" if self.is_audio else "rows", examples)

    def _usable(self, path: str, rows: list[tuple[Row, Record | None]]) -> list[tuple[Row, Record]]:
        unusable = [row for row, record in rows if record is None]
        if len(unusable) == len(rows):
            given = "a recording" if self.is_audio else "a text"
            raise DataError(f"{path} has no row with both {given} and an answer.")
        if unusable:
            logger.warning(
                f"left out {len(unusable):,} row(s) with {self._lack}, such as {unusable[0].place}"
            )
        return [(row, record) for row, record in rows if record is not None]

    def _split_rows(self, rows: list[tuple[str, Row, Record]], given: Keys) -> tuple[SplitIds, SplitRecord]:
        """Return the side of each row of `data.train`, and the record of that.

        Without a group column, rows with the same text are a group: a repeat would flatter the scores.
        `given` are the keys of the rows that `data.valid` and `data.test` name.
        """
        column, record = self._config.group_column, self._earlier_record()
        texts = self._text_keys([own for _, _, own in rows])
        if column:
            groups = [_group(row, column) for _, row, _ in rows]
            keys = _keys(f"{column}\0{group}" for group in groups)
            # A group that is not on record follows its rows: the earlier run may have had no such column.
            follows = (record.lookup(keys) == UNSEEN) & (record.lookup(texts) != UNSEEN)
            record = record.with_entries(keys[follows], record.lookup(texts[follows]))
        else:
            said = self._said if not self._by_position else lambda own: "\0".join(self._texts(own))
            groups, keys = [said(own) for _, _, own in rows], texts
        spared = np.isin(texts, given) & (not self._by_position)
        names = np.array([name for name, _, _ in rows])
        for own in (names == source.name for source in self._sources["train"]):
            spared[own] &= can_drop_overlap(spared[own].sum(), own.sum())
        record = record.release(self._released, np.append(keys[~spared], texts[~spared]))
        sides = np.where(spared, LEFT_OUT, record.lookup(keys)).astype(np.int8)
        if len(new := np.flatnonzero(sides == UNSEEN)):
            strata = [(rows[at][0], None if column else self._stratum(rows[at][2])) for at in new]
            drawn = draw_row_splits(
                [groups[at] for at in new], strata, self._fractions, self._config.split_seed, len(rows)
            )
            sides[new] = [SPLITS.index(split) for split in drawn]
        for split, fraction in self._fractions.items():
            if fraction != 0 and SPLITS.index(split) not in sides:
                raise self._too_small_error(split, "few groups" if column else "few different rows")
        return sides, record.with_entries(
            np.append(keys[~spared], texts[~spared]), np.tile(sides[~spared], 2)
        )

    def _said(self, record: Record) -> str:
        """The row's text, equal for rows that differ only in the spaces around it."""
        return "\0".join(text.strip() for text in self._texts(record))

    def _text_keys(self, records: Sequence[Record]) -> Keys:
        return _keys(map(self._said, records))


def _keys(texts: Iterable[str]) -> Keys:
    return np.fromiter(map(hash_group, texts), np.uint64)


def _group(row: Row, column: str) -> str:
    if is_blank(value := row.value(column, "data.group_column")):
        raise row.error(f"{column!r} is empty, so the row belongs to no group")
    return str(value).strip()
