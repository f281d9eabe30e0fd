"""Datasets of rows, held in memory: read from tables, turned into records by a task, and split."""

import hashlib
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import nsmallest
from operator import itemgetter
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from etude.config.schema import Config
from etude.config.settings import Settings
from etude.data.dataset import Dataset, DatasetBuilder
from etude.data.io.columns import ColumnChoice, find_unread_texts, to_name_list
from etude.data.io.rows import Row, is_blank, logging_remarks
from etude.data.io.sources import Source
from etude.data.io.tables import load_rows, read_table
from etude.data.labelled.saved_head import SavedHead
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
from etude.utils.formatting import format_count
from etude.utils.logging import logger
from etude.utils.rng import Stream

Record = TypeVar("Record")
Sources = dict[str, list[Record]]


@dataclass(frozen=True)
class RowDataset(Dataset, Generic[Record]):
    """A run's records, by split and by source."""

    has_rows = True

    splits: dict[str, Sources[Record]]

    @property
    def train(self) -> list[Record]:
        """The training records of all the sources."""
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
        return f"{format_count(train, 'row')} to train on, {valid:,} for validation{tested}"


class _Prepared(NamedTuple, Generic[Record]):
    splits: dict[str, Sources[Record]]
    settings: Settings  # that would read the rows in the same way
    split_record: SplitRecord


class RowDatasetBuilder(DatasetBuilder, Generic[Record]):
    """Reads and splits the rows of a run. A subclass says what the columns mean."""

    has_rows = True
    labelled = True
    _unusable_reason = "no text or no answer"  # why a row is left out, for the warning

    def __init__(self, config: Config) -> None:
        super().__init__(config.data)
        self._options = config.objective.model_dump()
        self._text = ColumnChoice(config.data.text_column, "data.text_column")
        self._label = ColumnChoice(config.data.label_column, "data.label_column")
        self._grouping = [config.data.group_column] if config.data.group_column else []
        self._head: SavedHead | None = None

    def use_saved_head(self, head: SavedHead | None) -> None:
        """Match the labels with those of the starting model's head. Call it before reading."""
        self._head = head

    @abstractmethod
    def _interpret(self, rows: Sequence[Row], train_rows: int) -> tuple[Sequence[Record | None], Settings]:
        """Return a record for each row, or None to leave it out, and the settings that were inferred.

        `rows` are those of every split, and the first `train_rows` of them are from `data.train`.
        """

    @abstractmethod
    def _texts(self, record: Record) -> Sequence[str]:
        """Return the record's texts, on which a tokenizer is trained."""

    def _identifying_texts(self, record: Record) -> Sequence[str]:
        """Return the texts by which rows count as duplicates, and so stay in one split."""
        return self._texts(record)

    def _other_texts(self, record: Record) -> Sequence[str]:
        """Return any other texts by which a later run, of another recipe, would know this row."""
        return ()

    def _stratum(self, record: Record) -> Hashable:
        """Return the record's stratum. Each stratum is held out in proportion to its size."""
        return None

    def _read(self, path: Path) -> Iterator[Row]:
        return read_table(path, self._config.encoding)

    def with_config(self, config: Config) -> "RowDatasetBuilder[Record]":
        return type(self)(config)

    def inferred_settings(self) -> Settings:
        return self._prepared.settings

    def train_bytes(self) -> int:
        return sum(len(text.encode()) for text in self._tokenizer_sample())

    def tokenize(self, tokenizer: Tokenizer) -> RowDataset[Record]:
        weights = [source.weight for source in self._sources["train"] if source.weight is not None]
        return RowDataset(tokenizer, self._prepared.splits, weights=weights or None, split=self.split)

    @cached_property
    def split(self) -> SplitFile:
        stored = self._prepared.split_record.to_bytes()
        folder = self._cache.entry(
            "records", hashlib.sha256(stored).hexdigest(), lambda to: (to / SPLIT_FILE).write_bytes(stored)
        )
        return SplitFile.at(folder / SPLIT_FILE)

    def _tokenizer_sample(self) -> Iterator[str]:
        sources = self._prepared.splits["train"].values()
        return (text for records in sources for record in records for text in self._texts(record))

    def _sample_key(self) -> Any:
        return value_digest(list(self._tokenizer_sample()))

    @property
    def _given(self) -> list[tuple[str, Source]]:
        return [(split, source) for split in SPLITS for source in self._sources.get(split, ())]

    @cached_property
    def _tables(self) -> list[list[Row]]:
        with logging_remarks():
            tables = [load_rows(self._read_source(source)) for _, source in self._given]
        for (_, source), rows in zip(self._given, tables, strict=True):
            if not rows:
                raise DataError(f"{source.path} holds no rows.")
        return tables

    def _read_source(self, source: Source) -> Iterable[Row]:
        """Read a source's rows, or draw `data.limit` of them: a sorted table begins with only one class."""
        rows = (row for path in source.files for row in self._read(path))
        if self._config.limit is None:
            return rows
        random = Stream(self._config.split_seed).fork("limit").generator()
        drawn = nsmallest(self._config.limit, ((random.random(), at, row) for at, row in enumerate(rows)))
        if len(drawn) == self._config.limit:
            logger.info(f"Drew {len(drawn):,} rows of {source.name}, by data.limit")
        return [row for _, _, row in sorted(drawn, key=itemgetter(1))]

    @cached_property
    def _prepared(self) -> _Prepared[Record]:
        """Interpret the rows of every source together, and divide those of `data.train` among the splits."""
        every = [row for rows in self._tables for row in rows]
        train_rows = sum(map(len, self._tables[: len(self._sources["train"])]))
        if self._config.limit:  # the draw may have left a rare label out of the training rows alone
            train_rows = len(every)
        with logging_remarks():
            records, settings = self._interpret(every, train_rows)
        self._warn_of_unread_texts(every, settings)

        splits: dict[str, Sources[Record]] = {split: {} for split in SPLITS}
        members: dict[str, list[tuple[Row, Record]]] = {split: [] for split in SPLITS}
        remaining, undivided = iter(records), list[tuple[str, Row, Record]]()
        for (split, source), rows in zip(self._given, self._tables, strict=True):
            kept = self._drop_unusable(source.path, list(zip(rows, remaining, strict=False)))
            if split == "train":
                undivided += [(source.name, row, record) for row, record in kept]
                kept = []
            splits[split][source.name] = [record for _, record in kept]
            members[split] += kept

        in_files = {split: self._text_keys([record for _, record in members[split]]) for split in HELD_OUT}
        sides, split_record = self._split_rows(undivided, np.concatenate(list(in_files.values())))
        for (name, row, record), side in zip(undivided, sides, strict=True):
            if side != LEFT_OUT:
                splits[SPLITS[side]].setdefault(name, []).append(record)
                members[SPLITS[side]].append((row, record))
        for source in self._sources["train"]:
            if not splits["train"][source.name]:
                raise self._all_held_out_error(source)
        self._warn_of_overlap(members, split_record, int((sides == LEFT_OUT).sum()))
        del self._tables  # only the records need to stay in memory
        return _Prepared(splits, settings, split_record.with_held_out(in_files))

    def _warn_of_unread_texts(self, rows: Sequence[Row], settings: Settings) -> None:
        if self._text.names or self.is_audio:
            return
        read = [name for key in settings if key.endswith("column") for name in to_name_list(settings[key])]
        if unread := find_unread_texts(rows, read):
            columns = rows[0].format_columns(*unread)
            logger.warning(f"the model will not see the text in {columns}; data.text_column chooses")

    def _warn_of_overlap(
        self, members: dict[str, list[tuple[Row, Record]]], split_record: SplitRecord, left_out: int
    ) -> None:
        counts, examples = {}, {}
        for split in HELD_OUT:
            trained = split_record.trained_on(self._text_keys([record for _, record in members[split]]))
            counts[split] = int(trained.sum()), len(trained)
            if trained.any():
                examples[split] = members[split][int(trained.argmax())][0].place
        Overlap(left_out, counts).warn("recordings" if self.is_audio else "rows", examples)

    def _drop_unusable(self, path: str, rows: list[tuple[Row, Record | None]]) -> list[tuple[Row, Record]]:
        unusable = [row for row, record in rows if record is None]
        if len(unusable) == len(rows):
            given = "a recording" if self.is_audio else "a text"
            raise DataError(f"{path} has no row with both {given} and an answer.")
        if unusable:
            logger.warning(
                f"left out {len(unusable):,} row(s) with {self._unusable_reason}, such as {unusable[0].place}"
            )
        return [(row, record) for row, record in rows if record is not None]

    def _split_rows(
        self, rows: list[tuple[str, Row, Record]], held_out: Keys
    ) -> tuple[SplitIds, SplitRecord]:
        """Return the split of each row of `data.train`, and the updated record of the splits.

        Without a group column, rows with the same text are a group: a repeat would flatter the scores.
        `held_out` are the keys of the rows in the files of `data.valid` and `data.test`.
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
            group = (lambda own: "\0".join(self._texts(own))) if self._by_position else self._stripped_text
            groups, keys = [group(own) for _, _, own in rows], texts
        dropped = np.isin(texts, held_out) & (not self._by_position)
        names = np.array([name for name, _, _ in rows])
        for own in (names == source.name for source in self._sources["train"]):
            dropped[own] &= can_drop_overlap(dropped[own].sum(), own.sum())
        kept_keys = np.append(keys[~dropped], texts[~dropped])
        record = record.release(self._released, kept_keys)
        sides = np.where(dropped, LEFT_OUT, record.lookup(keys)).astype(np.int8)
        new = np.flatnonzero(sides == UNSEEN)
        if len(new):
            strata = [(rows[at][0], None if column else self._stratum(rows[at][2])) for at in new]
            drawn = draw_row_splits(
                [groups[at] for at in new], strata, self._fractions, self._config.split_seed, len(rows)
            )
            sides[new] = [SPLITS.index(split) for split in drawn]
        for split, fraction in self._fractions.items():
            if fraction != 0 and SPLITS.index(split) not in sides:
                raise self._too_small_error(split, "few groups" if column else "few different rows")
        others = [self._other_texts(own) for _, _, own in rows]
        named = np.flatnonzero(~dropped & np.array(list(map(bool, others))))
        record = record.with_entries(_keys(_join_stripped(others[at]) for at in named), sides[named])
        return sides, record.with_entries(kept_keys, np.tile(sides[~dropped], 2))

    def _text_keys(self, records: Sequence[Record]) -> Keys:
        return _keys(map(self._stripped_text, records))

    def _stripped_text(self, record: Record) -> str:
        """Return the row's text in a form that ignores the spaces around it."""
        return _join_stripped(self._identifying_texts(record))


def _join_stripped(texts: Iterable[str]) -> str:
    return "\0".join(text.strip() for text in texts)


def _keys(texts: Iterable[str]) -> Keys:
    return np.fromiter(map(hash_group, texts), np.uint64)


def _group(row: Row, column: str) -> str:
    value = row.value(column, "data.group_column")
    if is_blank(value):
        raise row.error(f"{column!r} is empty, so the row belongs to no group")
    return str(value).strip()
