"""`etude predict`: a model's answer for each row of a file, in order."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from etude.config.arguments import Columns
from etude.config.settings import parse_encoding
from etude.data.audio.clips import read_audio_rows, without_audio_bytes
from etude.data.audio.decoding import is_audio_input
from etude.data.io.columns import ColumnChoice, choose_input_column
from etude.data.io.downloads import command_cache, to_local_path
from etude.data.io.python_data import read_python_rows
from etude.data.io.rows import Row, logging_remarks
from etude.data.io.sources import check_path, find_audio_files
from etude.data.io.tables import read_table_or_lines
from etude.data.io.writers import check_output, merge_fields, write_table
from etude.data.labelled.conll import is_conll, read_conll
from etude.errors import DataError
from etude.evaluation.rows import count_unknown_inputs
from etude.inference.model import Model
from etude.tasks.base import Answer, Pipeline, TableSample, run_pipeline, sample_rows
from etude.tasks.replicas import require_same_input
from etude.utils.files import expand_user
from etude.utils.logging import logger, report_progress
from etude.workflows.multiprocess import ModelOptions, open_ranks

_ROWS_PER_REPORT = 4096


def predict(
    name: str,
    file: Any,
    output: Path | None,
    text_column: Columns,
    choice_column: Columns,
    audio_column: str | None,
    language: str | None,
    encoding: str | None,
    running: ModelOptions,
    on_result: Callable[[dict[str, Any]], None] | None = None,
) -> None:
    """Write each row, with its own fields and the model's answer, to `output`, and pass it to `on_result`.

    No more than a chunk of the rows is in memory at a time. Of several ranks, only rank 0 writes.
    """

    def merge(answers: Iterable[tuple[Row, Answer]]) -> Iterator[dict[str, Any]]:
        warned = False
        for row, answer in answers:
            shared = [field for field in answer if field in row.fields]
            if shared and not warned:
                logger.warning(f"the input's own {shared[0]!r} is kept as 'input_{shared[0]}'")
                warned = True
            result = merge_fields(without_audio_bytes(row).fields, answer)
            if on_result:
                on_result(result)
            yield result

    def write(answers: Iterable[tuple[Row, Answer]]) -> None:
        if output:
            write_table(output, merge(answers))
        else:
            exhaust(merge(answers))

    with open_ranks(running) as ranks:
        text = choose_input_column(text_column, audio_column)
        output = ranks.own_output(output, check_output)
        rows = InputRows(file, text, encoding)
        model = ranks.load(name)
        build = partial(_build_predictor, text, ColumnChoice(choice_column, "--choice-column"), language)
        ranks.call_workers(run_over_rows, build, rows, exhaust)
        run_over_rows(model, build, rows, write)


def _build_predictor(
    text: ColumnChoice, choices: ColumnChoice, language: str | None, model: Model, sample: Sequence[Row]
) -> Pipeline[Answer]:
    return model.predictor(TableSample(sample, text, choices, language))


def run_over_rows(
    model: Model, build: "partial[Pipeline[Any]]", rows: "InputRows", consume: Callable[[Any], None]
) -> None:
    """On every rank, run the pipeline from `build(model, sample)`, and `consume` the rows and results."""
    require_same_input(lambda: f"{build.args} {rows.digest()}")
    pipeline = build(model, sample_rows(rows))
    with count_unknown_inputs(model):
        consume(run_pipeline(pipeline, rows))


def exhaust(results: Iterable[Any]) -> None:
    """Compute the results, and keep none."""
    deque(results, maxlen=0)


class InputRows:
    """The input of `predict` or `embed`: the rows of a file, of a folder of recordings, or of data in memory.

    Empty rows are kept. A file is read anew for each iteration, and is never held whole. The constructor
    reads all rows once, to count them and to find a bad last row before the model has spent hours on the
    others.
    """

    def __init__(self, file: Any, columns: ColumnChoice, encoding: str | None = None) -> None:
        self._column, self._encoding = (*columns.names, "text")[0], parse_encoding(encoding)
        self._in_memory: list[Row] | None = None
        self._audio_files: tuple[Path, ...] = ()
        if isinstance(file, str | os.PathLike):
            self._path = expand_user(to_local_path(check_path(file, "FILE"), "FILE"))
            may_be_glob = not self._path.exists()
            if is_audio_input(self._path) or self._path.is_dir() or may_be_glob:
                self._audio_files = find_audio_files(str(self._path), "FILE")[0]
        else:
            self._path = Path("file")
            self._in_memory = list(read_python_rows(file, "file", self._column))
        self._count = 0
        with logging_remarks():
            for _ in self:
                self._count += 1
                if self._count % _ROWS_PER_REPORT == 0:
                    report_progress("Reading the rows", self._count, 0)
        if not self._count:
            raise DataError(f"{self._path} holds no rows.")

    def digest(self) -> str:
        """Return a digest of the content, wherever this machine keeps it."""
        if self._in_memory is None:
            parts: Iterable[str] = command_cache().digests(self._audio_files or [self._path])
        else:
            parts = (ascii(row.fields) for row in self._in_memory)
        digest = hashlib.sha256()
        for part in parts:
            digest.update(part.encode())
        return digest.hexdigest()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        if self._in_memory is not None:
            return iter(self._in_memory)
        if self._audio_files:
            tables = (read_audio_rows(file, self._encoding, every_row=True) for file in self._audio_files)
            return (row for rows in tables for row in rows)
        if is_conll(self._path, self._encoding):
            word_column = int(self._column) if self._column.isdecimal() else None
            return read_conll(self._path, word_column=word_column, encoding=self._encoding)
        return read_table_or_lines(self._path, self._encoding, every_row=True, column=self._column)
