"""Files of rows: CSV, TSV, JSON Lines, a JSON array or Parquet."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from etude.data.columns import is_usual
from etude.data.rows import Row, brief
from etude.data.text_files import content_suffix, open_text
from etude.errors import DataError

_JSON = (".jsonl", ".ndjson", ".json")
_DELIMITED = (".csv", ".tsv", ".tab")
_UNREAD = (".xlsx", ".xls", ".arrow")
_SAMPLED_ROWS = 200
_LONGEST_CELL = 2**30


def is_table(path: Path) -> bool:
    return content_suffix(path) in (*_JSON, *_DELIMITED, *_UNREAD, ".parquet")


def read_table(path: Path) -> Iterator[Row]:
    """A file of another suffix is taken for delimited text. Rows with nothing in them are passed over."""
    suffix = content_suffix(path)
    if suffix in _UNREAD:
        raise DataError(f"Cannot read {path}. Save it as CSV, JSON Lines or Parquet.")
    return (
        _json_rows(path) if suffix in _JSON else _parquet_rows(path) if suffix == ".parquet" else _cells(path)
    )


def read_table_or_lines(path: Path, column: str = "text") -> Iterator[Row]:
    """A line of plain text is a row with one column."""
    if is_table(path):
        yield from read_table(path)
        return
    with open_text(path) as file:
        for number, line in enumerate(file, start=1):
            yield Row(path, number, {column: line.removesuffix("\n")})


def _json_rows(path: Path) -> Iterator[Row]:
    with open_text(path) as file:
        lines = ((number, line) for number, line in enumerate(file, start=1) if not line.isspace())
        for index, (number, line) in enumerate(lines):
            if index == 0 and line.lstrip().startswith("["):
                for item, fields in enumerate(_parsed(line + file.read(), path, number), start=1):
                    yield _json_row(Row(path, item, fields, "item"))
            else:
                # Joining files with `cat` leaves their marks at the start of lines.
                yield _json_row(Row(path, number, _parsed(line.lstrip("\ufeff").rstrip(), path, number)))


def _parsed(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        line, problem = line + error.lineno - 1, f"not valid JSON ({error.msg}, column {error.colno})"
    except (RecursionError, ValueError):
        problem = "a value is nested too deeply or a number is too long"
    raise DataError(f"{path}, line {line}: {problem}. JSON Lines has one object on each line.")


def _json_row(row: Row) -> Row:
    if not isinstance(row.fields, dict):
        raise row.error(f"not a JSON object, but {brief(row.fields)}. JSON Lines has one object on each line")
    return row


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(1024))
            yield from (Row(path, number, fields, "row") for number, fields in enumerate(rows, start=1))
    except (OSError, pyarrow.ArrowException) as error:
        raise DataError(f"Cannot read {path} as Parquet: {str(error).partition(chr(10))[0]}") from None


def _cells(path: Path) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    dialect = _dialect(path)
    with open_text(path, own_line_ends=True) as file:  # spans count those inside a cell
        records = _records(file, path, dialect)
        opening = list(islice(records, _SAMPLED_ROWS))
        if not opening:
            return
        header = _header_among([cells for _, cells in opening])
        names = _names(path, *opening[header])
        for line, cells in chain(opening[header + 1 :], records):
            row = Row(path, line, dict(zip(names, chain(cells, [""] * len(names)), strict=False)))
            if _width(cells) > len(names):
                raise row.error(
                    f"{len(cells)} cells, but the header has {len(names)}. "
                    f"Put quotes around a cell that holds {dialect['delimiter']!r}"
                )
            yield row


def _records(lines: Iterable[str], path: Path, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    reader, start = csv.reader(lines, strict=True, **dialect), 1
    try:
        for cells in reader:
            if (_width(cells) or cells == [""]) and not (start == 1 and cells[0].startswith("sep=")):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {start}: a quoted cell is not closed properly ({error}).") from None


def _dialect(path: Path) -> dict[str, Any]:
    """The delimiter that gives the first rows one width. The suffix's own wins a tie."""
    with open_text(path) as file:
        sample = list(islice(file, _SAMPLED_ROWS))

    def fit(delimiter: str) -> float:
        rows = [cells for cells in csv.reader(sample, delimiter=delimiter) if _width(cells)]
        width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (1, 0)
        headed = len(rows) > 0 and len(rows[_header_among(rows)]) > 1
        return count / len(rows) if width > 1 and headed else 0

    usual = ",;\t|" if content_suffix(path) == ".csv" else "\t,;|"
    declared = re.fullmatch(r"sep=(.)\n", sample[0] if sample else "")
    delimiter = declared[1] if declared else max(usual, key=fit)
    if delimiter == "\t" and _has_bare_quotes(path):
        return {"delimiter": delimiter, "quoting": csv.QUOTE_NONE}
    header = next((line for line in sample if delimiter in line), "")
    spaced = delimiter != "\t" and header.count(f"{delimiter} ") == header.count(delimiter) > 0
    return {"delimiter": delimiter, "skipinitialspace": spaced}


def _has_bare_quotes(path: Path) -> bool:
    """Spreadsheets quote the cells of a TSV; most programs write quotes as they come."""
    with open_text(path) as file:
        try:
            cells = chain.from_iterable(csv.reader(file, delimiter="\t", strict=True))
            return any("\t" in cell and "\n" in cell for cell in cells)  # it swallowed whole rows
        except csv.Error:
            return True


def _header_among(rows: list[list[str]]) -> int:
    """Titles above it fill one cell. So does the header of a single column, which the rows below show."""
    if is_usual(rows[0][0]):
        return 0
    for index, cells in enumerate(rows[:6]):
        if sum(bool(cell.strip()) for cell in cells) > 1:
            below = rows[index:]
            named = all(len(cell) <= 40 and not cell.rstrip().endswith((".", "?", "!")) for cell in cells)
            alike = sum(len(other) == len(cells) for other in below) > 0.9 * len(below)
            return index if named and alike else 0
    return 0


def _names(path: Path, line: int, cells: list[str]) -> list[str]:
    names = [cell.strip() or f"column {index + 1}" for index, cell in enumerate(cells[: _width(cells)])]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{path}, line {line}: two columns are named {repeated[0]!r}. Is the header missing?")
    return names


def _width(cells: list[str]) -> int:
    """Up to the last that holds something."""
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)
