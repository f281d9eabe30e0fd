"""Reading a table of any format: CSV, TSV, JSON Lines, a JSON array, Parquet or an Excel workbook.

The Parquet and JSON readers are here too. Those of JSON stream, accept NaN, and report the line of an error.
"""

import json
import math
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate, count
from pathlib import Path
from typing import Any, TextIO

import psutil

from etude.data.io import limits
from etude.data.io.columns import attach_class_names, parquet_features, with_class_names
from etude.data.io.csv_files import read_delimited
from etude.data.io.excel import read_workbook
from etude.data.io.rows import Row, quote_value
from etude.data.io.sections import AFTER_LINE, WHOLE, Section
from etude.data.io.text_files import (
    ByteRange,
    can_seek,
    content_suffix,
    numbered_lines,
    open_seekable,
    open_text,
)
from etude.errors import DataError
from etude.utils.logging import quote_data

_DECODER = json.JSONDecoder(strict=False)
_NOT_SPACE = re.compile(r"\S")
_READ_CHARS = 2**16
_LONGEST_TOKEN = 16  # a fault this near the end of what was read may be only where the reading stopped
_JSON_HINT = "JSON Lines has one object on each line"
_SCALAR_FIELDS = r'(?:"\w+"\s*:\s*(?:"(?:[^"\\]|\\.)*"|[\w.]+)\s*,\s*)*'
_SQUAD_START = re.compile(rf'\s*\{{\s*{_SCALAR_FIELDS}"data"\s*:\s*\[\s*\{{\s*{_SCALAR_FIELDS}"paragraphs"')

_JSON = (".jsonl", ".ndjson", ".json")
_DELIMITED = (".csv", ".tsv", ".tab")
_UNSUPPORTED = (".xls", ".arrow")

_SECONDS_BETWEEN_CHECKS = 0.05
_MIN_ROWS, _MAX_ROWS = 16, 1024  # in a batch of Parquet
_BATCH_BYTES = 2**30


def read_table(path: Path, encoding: str | None = None, every_row: bool = False) -> Iterator[Row]:
    """Yield a table's rows. An unknown suffix means delimited text. `encoding` is as for `open_text`.

    What a spreadsheet has among its data, such as empty rows and totals, is skipped. `every_row` keeps it,
    for results that have to line up with the file.
    """
    suffix = content_suffix(path)
    if suffix in _UNSUPPORTED:
        raise DataError(f"Cannot read {path}. Save it as CSV, JSON Lines, Parquet or .xlsx.")
    if suffix in _JSON:
        return with_class_names(_read_json(path, encoding), path)
    if suffix == ".parquet":
        return with_class_names(read_parquet(path), path)
    if suffix == ".xlsx":
        return read_workbook(path, every_row)
    return read_delimited(path, encoding, every_row)


def has_sections(path: Path, encoding: str | None = None) -> bool:
    """Return whether a table can be read in sections. A CSV cannot, since a quoted cell may span lines."""
    if content_suffix(path) in _JSON and can_seek(path, encoding):
        with open_text(path, encoding) as file:
            return not (_ArrayParser(file, path).take("[") or _is_squad(path, encoding))
    return path.suffix.lower() == ".parquet"


def read_section(
    path: Path, section: Section, encoding: str | None = None, first_line: int = 1
) -> Iterator[Row]:
    """Yield the rows in a section of a table, which is all of it unless it `has_sections`.

    The lines of JSON are numbered from `first_line`, which takes `count_lines_before` a long read to find.
    """
    if section == WHOLE:
        return read_table(path, encoding)
    if content_suffix(path) in _JSON:
        rows = _read_json_lines(path, encoding, section.byte_range(path, AFTER_LINE), first_line)
    else:
        rows = read_parquet(path, section)
    return with_class_names(rows, path)


def count_lines_before(path: Path, section: Section) -> int:
    """Return the number of lines that precede a section of JSON Lines, and 0 for any other file."""
    within = section.byte_range(path, AFTER_LINE) if content_suffix(path) in _JSON else None
    if not within:
        return 0
    with open_text(path, within=(0, within[0])) as file:
        return sum(text.count("\n") for text in iter(partial(file.read, _READ_CHARS), ""))


def read_table_or_lines(
    path: Path, encoding: str | None = None, every_row: bool = False, column: str = "text"
) -> Iterator[Row]:
    """Yield the rows of a table, or each line of plain text as a row with one `column`."""
    if is_table(path):
        yield from read_table(path, encoding, every_row)
        return
    with open_text(path, encoding) as file:
        for number, line in numbered_lines(file, path):
            yield Row(path, number, {column: line.removesuffix("\n")})


def is_table(path: Path) -> bool:
    """Return whether a file's suffix is that of a table."""
    return content_suffix(path) in (*_JSON, *_DELIMITED, ".parquet", ".xlsx", *_UNSUPPORTED)


def load_rows(rows: Iterable[Row]) -> list[Row]:
    """List the rows, or refuse the one at which they have taken half of the memory that was free.

    The other half is for what is made of them: their records, tokens and batches.
    """
    process = psutil.Process()
    room, start = free_host_memory() / 2, process.memory_info().rss
    held, next_check = [], 0.0
    for row in rows:
        held.append(row)
        if time.monotonic() >= next_check:
            if process.memory_info().rss - start > room:
                raise row.error(
                    f"the rows so far take {room / 1e9:.1f} GB, which is half of the free memory, and all of "
                    "them have to be held. Use fewer rows, or a machine with more memory"
                )
            next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
    return held


def free_host_memory(sharing: int = 1) -> float:
    """Return the bytes that this process may still take, under the machine's, container's and its own limit.

    `sharing` processes divide the first two.
    """
    group, process = "/sys/fs/cgroup/memory", psutil.Process()
    in_container = _number(f"{group}.max", "", math.inf) - _number(f"{group}.stat", "anon ", 0)
    limit = process.rlimit(psutil.RLIMIT_AS)[0] if sys.platform == "linux" else 0
    in_process = limit - process.memory_info().vms if limit > 0 else math.inf
    return min(psutil.virtual_memory().available / sharing, in_container / sharing, in_process)


def _number(path: str, label: str, otherwise: float) -> float:
    with suppress(OSError):
        if found := re.search(rf"(?m)^{label}\s*(\d+)", Path(path).read_text(encoding="ascii")):
            return int(found[1])
    return otherwise


def _read_json(path: Path, encoding: str | None = None) -> Iterator[Row]:
    """Yield the rows of a file that is one array of objects, or has an object on each line."""
    with open_text(path, encoding) as file:
        array = _ArrayParser(file, path)
        if array.take("["):
            for number, item in enumerate(array.items(), 1):
                yield _check_object(Row(path, number, item, "item"))
            return
    yield from (_read_squad if _is_squad(path, encoding) else _read_json_lines)(path, encoding)


def _is_squad(path: Path, encoding: str | None) -> bool:
    with open_text(path, encoding) as file:
        return content_suffix(path) == ".json" and bool(_SQUAD_START.match(file.read(_READ_CHARS)))


def _read_squad(path: Path, encoding: str | None) -> Iterator[Row]:
    """Yield a row for each question of a file that nests them in paragraphs and articles, as SQuAD does."""
    with open_text(path, encoding) as file:
        try:
            articles = _DECODER.decode(file.read())["data"]
        except (RecursionError, ValueError) as error:
            raise _json_error(path, getattr(error, "lineno", 1), error) from None
    numbers = count(1)
    for place, article in enumerate(articles, 1):
        try:
            for paragraph in article["paragraphs"]:
                shared = {"title": article.get("title"), "context": paragraph["context"]}
                for question in paragraph["qas"]:
                    yield _check_object(Row(path, next(numbers), shared | question, "question"))
        except (KeyError, TypeError):
            raise DataError(
                f"{path}, article {place}: it should have `paragraphs`, each with a `context` and its `qas`."
            ) from None


def _read_json_lines(
    path: Path, encoding: str | None, within: ByteRange | None = None, first_line: int = 1
) -> Iterator[Row]:
    with open_text(path, encoding, within=within) as file:
        for number, line in numbered_lines(file, path, first_line):
            # Joining files with `cat` leaves their byte-order marks at the start of lines.
            if line := line.lstrip("\ufeff").rstrip():
                try:
                    fields = _DECODER.decode(line)
                except (RecursionError, ValueError) as error:
                    raise _json_error(path, number, error) from None
                yield _check_object(Row(path, number, fields))


class _ArrayParser:
    """Parses a JSON array, holding only one item at a time and what was read beyond it."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at = "", 0
        self._line, self._column = 1, 0  # where `_text` starts

    def take(self, mark: str) -> bool:
        """Consume `mark` if it comes next, and return whether it did."""
        if self._peek() != mark:
            return False
        self._at += 1
        return True

    def items(self) -> Iterator[Any]:
        for number in () if self.take("]") else count(1):
            yield self._item(number)
            if self.take("]"):
                break
            if not self.take(","):
                raise self._json_error(json.JSONDecodeError("Expecting ',' delimiter", self._text, self._at))
        if self._peek():
            raise self._json_error(json.JSONDecodeError("Extra data", self._text, self._at))

    def _item(self, number: int) -> Any:
        self._peek()
        while True:
            try:
                item, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if not error.msg.startswith("Unterminated") and error.pos < len(self._text) - _LONGEST_TOKEN:
                    raise self._json_error(error) from None
                end = len(self._text)
                if end - self._at <= limits.RECORD:
                    if self._read():
                        continue
                    raise self._json_error(error) from None
            except (RecursionError, ValueError) as error:
                line = self._line + self._text.count("\n", 0, self._at)
                raise _json_error(self._path, line, error) from None
            if end - self._at > limits.RECORD:
                raise DataError(f"{self._path}, item {number}: {limits.record_problem()}.")
            self._at = end
            return item

    def _peek(self) -> str:
        """Return the next character that is not a space, without consuming it. It is empty at the end."""
        while True:
            if found := _NOT_SPACE.search(self._text, self._at):
                self._at = found.start()
                return found[0]
            self._at = len(self._text)
            if not self._read():
                return ""

    def _read(self) -> bool:
        """Read more, doubling what is held so that parsing a long item again and again stays linear."""
        held = len(self._text) - self._at
        if more := self._file.read(max(_READ_CHARS, min(held, limits.RECORD + 1 - held))):
            last = self._text[: self._at].rpartition("\n")[2]
            ended = self._text.count("\n", 0, self._at)
            self._line, self._column = self._line + ended, len(last) + (0 if ended else self._column)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _json_error(self, error: json.JSONDecodeError) -> DataError:
        error.colno += self._column if error.lineno == 1 else 0
        return _json_error(self._path, self._line + error.lineno - 1, error)


def _json_error(path: Path, line: int, error: Exception) -> DataError:
    if isinstance(error, json.JSONDecodeError):
        problem = f"not valid JSON ({error.msg}, column {error.colno}). {_JSON_HINT}"
    else:
        problem = limits.nesting_problem() if isinstance(error, RecursionError) else "a number is too long"
    return DataError(f"{path}, line {line}: {problem}.")


def _check_object(row: Row) -> Row:
    if isinstance(row.fields, (dict, list)) and limits.is_too_deep(row.fields):
        raise row.error(limits.nesting_problem())
    if not isinstance(row.fields, dict):
        raise row.error(f"not a JSON object, but {quote_value(row.fields)}. {_JSON_HINT}")
    return row


def read_parquet(path: Path, section: Section = WHOLE) -> Iterator[Row]:
    """Yield the rows of a Parquet file, with the class names that `datasets` stored in it."""
    import pyarrow.parquet

    with open_seekable(path, b"PAR1") as stream:
        try:
            yield from _parquet_rows(pyarrow.parquet.ParquetFile(stream), path, section)
        except (OSError, ValueError, OverflowError, pyarrow.ArrowException) as error:
            cause = quote_data(str(error).partition("\n")[0])
            raise DataError(f"Cannot read {path} as Parquet: {cause}") from None


def _parquet_rows(file: Any, path: Path, section: Section) -> Iterator[Row]:
    """Yield the rows. A file's declared sizes leave out its repeats, so what comes out is counted too."""
    # Not the columns' own metadata: where that is damaged, asking pyarrow for it aborts the process.
    size, groups = path.stat().st_size, list(map(file.metadata.row_group, range(file.num_row_groups)))
    if limits.expands_too_far(size, sum(g.total_byte_size + g.num_rows * g.num_columns for g in groups)):
        raise DataError(f"{path}: {limits.expansion_problem()}.")
    depths = (file.schema.column(index).path.count(".") for index in range(len(file.schema)))
    if any(depth > 2 * limits.NESTING for depth in depths):
        raise DataError(f"{path}: {limits.nesting_problem()}.")
    longest = max([1, *(group.total_byte_size for group in groups)])  # a value that every row could repeat
    classes = parquet_features(file.schema_arrow.metadata)
    *starts, rows = accumulate((group.num_rows for group in groups), initial=0)
    own = [index for index, start in enumerate(starts) if section == WHOLE or section.holds(start, rows)]
    if not own:
        return
    done, unpacked = starts[own[0]], 0
    for batch in file.iter_batches(max(_MIN_ROWS, min(_MAX_ROWS, _BATCH_BYTES // longest)), own):
        batch = _decode_dictionaries(batch)
        for index in range(len(batch) if batch.nbytes > limits.RECORD else 0):
            if batch.slice(index, 1).nbytes > limits.RECORD:
                raise DataError(f"{path}, row {done + index + 1}: {limits.record_problem()}.")
        unpacked += batch.nbytes
        if limits.expands_too_far(size, unpacked):
            raise DataError(f"{path}, row {done + len(batch)}: {limits.expansion_problem()}.")
        labelled = classes.keys() & batch.schema.names
        for number, fields in enumerate(batch.to_pylist(), done + 1):
            for name in labelled:
                fields[name] = attach_class_names(fields[name], classes[name])
            yield Row(path, number, fields, "row")
        done += len(batch)


def _decode_dictionaries(batch: Any) -> Any:
    """Spell out a data frame's categories, so that their size counts."""
    import pyarrow

    columns = [c.dictionary_decode() if isinstance(c, pyarrow.DictionaryArray) else c for c in batch.columns]
    return pyarrow.RecordBatch.from_arrays(columns, batch.schema.names)
