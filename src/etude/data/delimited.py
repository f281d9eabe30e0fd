"""Rows of CSV and TSV."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from etude.data import limits
from etude.data.compression import content_suffix
from etude.data.grids import SAMPLED_ROWS, Record, grid_rows, header_among, is_empty, width
from etude.data.rows import Row
from etude.data.text_files import numbered_lines, open_text
from etude.errors import DataError

_ANY_CELL = 2**31 - 1  # the record's limit comes first, and names the line
_SAMPLED_CELLS = 2**19  # each is parsed once for every delimiter


class _BadQuote(DataError):
    pass


def delimited_rows(path: Path, encoding: str | None = None, every_row: bool = False) -> Iterator[Row]:
    csv.field_size_limit(_ANY_CELL)
    dialect = _dialect(path, encoding)
    with open_text(path, encoding, own_line_ends=True) as file:  # spans count those inside a cell
        remedy = f"Put quotes around a cell that holds {dialect['delimiter']!r}"
        records = _without_closing_blank_lines(_records(file, path, dialect))
        yield from grid_rows(path, records, "line", remedy, every_row)


def _records(file: TextIO, path: Path, dialect: dict[str, Any]) -> Iterator[Record]:
    start, size, last_line = 1, 0, ""

    def lines() -> Iterator[str]:
        nonlocal size, last_line
        for _, last_line in numbered_lines(file, path):
            if (size := size + len(last_line)) > limits.RECORD:
                raise _BadQuote(f"{path}, line {start}: {limits.record_problem()}. Is a quote left open?")
            yield last_line

    reader, ended_in_return = csv.reader(lines(), strict=True, **dialect), False
    try:
        for cells in reader:
            declares_delimiter = start == 1 and bool(cells) and cells[0].startswith("sep=")
            # On Windows, Python's `csv` ends rows with \r\r\n unless told otherwise. That is one line end.
            completes_line_end = ended_in_return and last_line == "\r\n"
            if not (declares_delimiter or completes_line_end):
                yield start, cells
            start, size, ended_in_return = reader.line_num + 1, 0, last_line.endswith("\r")
    except csv.Error as error:
        raise _BadQuote(f"{path}, line {start}: a quoted cell is not closed properly ({error}).") from None


def _without_closing_blank_lines(records: Iterator[Record]) -> Iterator[Record]:
    """A blank line between rows is an empty row, but those that end a file are not."""
    blank_lines: list[int] = []
    for number, cells in records:
        if len(cells) <= 1 and is_empty(cells):
            blank_lines.append(number)
            continue
        yield from ((line, []) for line in blank_lines)
        blank_lines.clear()
        yield number, cells


def _dialect(path: Path, encoding: str | None) -> dict[str, Any]:
    """The delimiter that gives the first rows one width. The suffix's own wins a tie."""
    sample, cells_seen = [], 0
    with open_text(path, encoding) as file:
        for _, line in islice(numbered_lines(file, path), SAMPLED_ROWS):
            sample.append(line)
            cells_seen += max(map(line.count, ",;\t|"))
            if cells_seen > _SAMPLED_CELLS:
                break

    def fit(delimiter: str) -> float:
        rows = [cells for cells in csv.reader(sample, delimiter=delimiter) if width(cells)]
        usual, count = Counter(map(len, rows)).most_common(1)[0] if rows else (1, 0)
        headed = len(rows) > 0 and len(rows[header_among(rows)]) > 1
        return count / len(rows) if usual > 1 and headed else 0

    usual = ",;\t|" if content_suffix(path) == ".csv" else "\t,;|"
    declared = re.fullmatch(r'sep=([^"\0])\n', sample[0] if sample else "")
    delimiter = declared[1] if declared else max(usual, key=fit)
    if delimiter == "\t" and _has_bare_quotes(path, encoding):
        return {"delimiter": delimiter, "quoting": csv.QUOTE_NONE}
    header = next((line for line in sample if delimiter in line), "")
    spaced = delimiter not in "\t " and header.count(f"{delimiter} ") == header.count(delimiter) > 0
    return {"delimiter": delimiter, "skipinitialspace": spaced}


def _has_bare_quotes(path: Path, encoding: str | None) -> bool:
    """Spreadsheets quote the cells of a TSV; most programs write quotes as they come."""
    with open_text(path, encoding) as file, suppress(_BadQuote):
        cells = (cell for _, own in _records(file, path, {"delimiter": "\t"}) for cell in own)
        return any("\t" in cell and "\n" in cell for cell in cells)  # it swallowed whole rows
    return True
