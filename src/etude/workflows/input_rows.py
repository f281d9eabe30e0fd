"""The rows that `predict` and `embed` are given: a file's, a folder's recordings, or data in memory."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etude.data.clips import audio_rows
from etude.data.columns import Asked
from etude.data.conll import is_conll, read_conll
from etude.data.downloads import local
from etude.data.python_rows import python_rows
from etude.data.remarks import remarks_to
from etude.data.rows import Row
from etude.data.sound import is_sound
from etude.data.sources import find_audio_files, place_named
from etude.data.tables import read_table_or_lines
from etude.errors import DataError
from etude.files import expanded
from etude.observer import Observer

_REPORTED_ROWS = 4096


class InputRows:
    """Every row, the empty ones too. A file is read anew for each iteration, and is never held whole.

    Making one reads all the rows once. That counts them, and finds a fault in the last row before the model
    has spent hours on the others.
    """

    def __init__(self, file: Any, asked: Asked, observer: Observer, encoding: str | None = None) -> None:
        self._column, self._encoding = (*asked.names, "text")[0], encoding
        self._in_memory: list[Row] | None = None
        self._audio_files: tuple[Path, ...] = ()
        if isinstance(file, str | os.PathLike):
            self._path = expanded(local(place_named(file, "FILE"), "FILE"))
            if is_sound(self._path) or self._path.is_dir() or not self._path.exists():  # a glob, the last
                self._audio_files = find_audio_files(str(self._path), "FILE", observer)[0]
        else:
            self._path = Path("file")
            self._in_memory = list(python_rows(file, "file", self._column))
        self._count = 0
        with remarks_to(observer):
            for _ in self:
                self._count += 1
                if self._count % _REPORTED_ROWS == 0:
                    observer.working("Reading the rows", self._count, 0)
        if not self._count:
            raise DataError(f"{self._path} holds no rows.")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        if self._in_memory is not None:
            return iter(self._in_memory)
        if self._audio_files:
            tables = (audio_rows(file, self._encoding, every_row=True) for file in self._audio_files)
            return (row for rows in tables for row in rows)
        if is_conll(self._path, self._encoding):
            word_column = int(self._column) if self._column.isdecimal() else None
            return read_conll(self._path, word_column=word_column, encoding=self._encoding)
        return read_table_or_lines(self._path, self._encoding, every_row=True, column=self._column)
