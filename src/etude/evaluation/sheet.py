"""The rows that a task scores, and the worked examples that go before each."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.config.schema import SourceConfig
from etude.data.clips import audio_rows, without_sound
from etude.data.held_rows import hold_rows
from etude.data.remarks import remarks_to
from etude.data.rows import Row
from etude.data.sources import find_audio_files, find_files
from etude.data.table_output import joined
from etude.data.tables import read_table
from etude.errors import DataError
from etude.evaluation.options import Options
from etude.observer import Observer
from etude.randomness import Stream

Reader = Callable[[Path, str | None], Iterator[Row]]  # of a file in an encoding


@dataclass(frozen=True)
class Sheet:
    rows: list[Row]  # all of them, whatever the limit, since they show what the columns mean
    scored: list[int]
    shots: list[Row]
    observer: Observer

    @classmethod
    def read(
        cls,
        data: str,
        options: Options,
        observer: Observer,
        reader: Reader = read_table,
        audio: bool = False,
    ) -> "Sheet":
        """Without a file of their own, the examples are drawn from the rows, and those are not scored."""
        rows = rows_of(data, "DATA", observer, reader, audio, options.encoding)
        pool = rows
        if options.shots_from:
            pool = rows_of(options.shots_from, "--shots-from", observer, reader, encoding=options.encoding)
        if options.shots > len(pool) - (pool is rows):
            raise DataError(f"{pool[0].path} has too few rows for {options.shots} shots.")
        drawn = [
            Stream(options.seed).fork("shots").permute(index, len(pool)) for index in range(options.shots)
        ]
        if drawn and pool is rows:
            observer.note(f"Took {len(drawn)} row(s) as examples, which are not scored; see --shots-from")
        scored = [index for index in range(len(rows)) if pool is not rows or index not in drawn]
        return cls(rows, scored[: options.limit], [pool[index] for index in drawn], observer)

    def labelled(self, answers: Sequence[Any]) -> list[int]:
        """The rows to score, given each one's answer or None."""
        kept = [index for index in self.scored if answers[index] is not None]
        if not kept:
            raise DataError(f"{self.rows[0].path} has no row with an answer to score against.")
        if len(kept) < len(self.scored):
            self.observer.warn(f"left out {len(self.scored) - len(kept):,} row(s) that lack an answer")
        return kept

    def beside(self, indices: Sequence[int], answers: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        return [
            joined(without_sound(self.rows[index]).fields, answer)
            for index, answer in zip(indices, answers, strict=True)
        ]


def files_of(data: str, called: str, observer: Observer, encoding: str | None = None) -> Sequence[Path]:
    return find_files(SourceConfig(path=data).path, called, observer, encoding)[0]


def rows_of(
    data: str,
    called: str,
    observer: Observer,
    reader: Reader = read_table,
    audio: bool = False,
    encoding: str | None = None,
) -> list[Row]:
    files: Sequence[Path]
    if audio:
        files, reader = find_audio_files(SourceConfig(path=data).path, called, observer)[0], audio_rows
    else:
        files = files_of(data, called, observer, encoding)
    with remarks_to(observer):
        rows = hold_rows(row for path in files for row in reader(path, encoding))
    if not rows:
        raise DataError(f"{data} holds no rows.")
    return rows
