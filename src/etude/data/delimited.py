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
from etude.data.grids import SAMPLED_ROWS, Record, grid_rows, header_among, width
from etude.data.rows import Row
from etude.data.text_files import numbered_lines, open_text
from etude.errors import DataError

_ANY_CELL = 2**31 - 1  # the record's limit comes first, and names the line


class _BadQuote(DataError):
    pass


def delimited_rows(path: Path) -> Iterator[Row]:
    csv.field_size_limit(_ANY_CELL)
    dialect = _dialect(path)
    with open_text(path, own_line_ends=True) as file:  # spans count those inside a cell
        remedy = f"Put quotes around a cell that holds {dialect['delimiter']!r}"
        yield from grid_rows(path, _records(file, path, dialect), "line", remedy)


def _records(file: TextIO, path: Path, dialect: dict[str, Any]) -> Iterator[Record]:
    start, size = 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for _, line in numbered_lines(file, path):
            if (size := size + len(line)) > limits.RECORD:
                raise _BadQuote(f"{path}, line {start}: {limits.record_problem()}. Is a quote left open?")
            yield line

    reader = csv.reader(lines(), strict=True, **dialect)
    try:
        for cells in reader:
            if (width(cells) or cells == [""]) and not (start == 1 and cells[0].startswith("sep=")):
                yield start, cells
            start, size = reader.line_num + 1, 0
    except csv.Error as error:
        raise _BadQuote(f"{path}, line {start}: a quoted cell is not closed properly ({error}).") from None


def _dialect(path: Path) -> dict[str, Any]:
    """The delimiter that gives the first rows one width. The suffix's own wins a tie."""
    with open_text(path) as file:
        sample = [line for _, line in islice(numbered_lines(file, path), SAMPLED_ROWS)]

    def fit(delimiter: str) -> float:
        rows = [cells for cells in csv.reader(sample, delimiter=delimiter) if width(cells)]
        usual, count = Counter(map(len, rows)).most_common(1)[0] if rows else (1, 0)
        headed = len(rows) > 0 and len(rows[header_among(rows)]) > 1
        return count / len(rows) if usual > 1 and headed else 0

    usual = ",;\t|" if content_suffix(path) == ".csv" else "\t,;|"
    declared = re.fullmatch(r'sep=([^"\0])\n', sample[0] if sample else "")
    delimiter = declared[1] if declared else max(usual, key=fit)
    if delimiter == "\t" and _has_bare_quotes(path):
        return {"delimiter": delimiter, "quoting": csv.QUOTE_NONE}
    header = next((line for line in sample if delimiter in line), "")
    spaced = delimiter not in "\t " and header.count(f"{delimiter} ") == header.count(delimiter) > 0
    return {"delimiter": delimiter, "skipinitialspace": spaced}


def _has_bare_quotes(path: Path) -> bool:
    """Spreadsheets quote the cells of a TSV; most programs write quotes as they come."""
    with open_text(path) as file, suppress(_BadQuote):
        cells = (cell for _, own in _records(file, path, {"delimiter": "\t"}) for cell in own)
        return any("\t" in cell and "\n" in cell for cell in cells)  # it swallowed whole rows
    return True
