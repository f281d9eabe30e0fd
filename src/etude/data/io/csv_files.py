"""Reading CSV and TSV, and turning any grid of cells into rows.

Files that people save from a spreadsheet have more than data in them: titles above the header, empty rows,
repeats of the header, a closing row of totals. `grid_to_rows` finds the header and skips the rest.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, TextIO

from etude.data.io import limits
from etude.data.io.columns import has_text_and_label, is_standard_name
from etude.data.io.rows import Row, UnreadableCell, is_numeral, normalize_name, remark
from etude.data.io.text_files import content_suffix, numbered_lines, open_text
from etude.errors import DataError
from etude.utils.logging import quote_data

GridRow = tuple[int, list[str]]  # its line or row, and its cells
SAMPLED_ROWS = 200
_SAMPLED_COLUMNS = 1024  # enough to tell a header from a title
_TITLE_ROWS = 6
_PREAMBLE_ROWS = 20
_FENCE = "```"
_TOTAL = re.compile(r"(grand)?totals?|sum|summe|gesamt|totale|totaal|итого|всего|合计|总计|合計")

_NO_CELL_LIMIT = 2**31 - 1  # the record's limit comes first, and names the line
_SAMPLED_CELLS = 2**19  # each is parsed once for every delimiter


class _BadQuote(DataError):
    """A quoted cell is not closed."""


def read_delimited(path: Path, encoding: str | None = None, every_row: bool = False) -> Iterator[Row]:
    """Yield the rows of a CSV or TSV file, whose delimiter and quoting are detected."""
    csv.field_size_limit(_NO_CELL_LIMIT)
    dialect = _detect_dialect(path, encoding)
    with open_text(path, encoding, keep_line_ends=True) as file:  # spans count those inside a cell
        remedy = f"Put quotes around a cell that holds {dialect['delimiter']!r}"
        records = _without_closing_blank_lines(_parse_records(file, path, dialect))
        yield from grid_to_rows(path, records, "line", remedy, every_row)


def _parse_records(file: TextIO, path: Path, dialect: dict[str, Any]) -> Iterator[GridRow]:
    start, size, last_line = 1, 0, ""

    def lines() -> Iterator[str]:
        nonlocal size, last_line
        for _, last_line in numbered_lines(file, path):
            size += len(last_line)
            if size > limits.RECORD:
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


def _without_closing_blank_lines(records: Iterator[GridRow]) -> Iterator[GridRow]:
    """Drop the blank lines that end a file. One between rows is an empty row."""
    blank_lines: list[int] = []
    for number, cells in records:
        if len(cells) <= 1 and _is_empty(cells):
            blank_lines.append(number)
            continue
        if blank_lines:
            yield from ((line, []) for line in blank_lines)
            blank_lines.clear()
        yield number, cells


def _detect_dialect(path: Path, encoding: str | None) -> dict[str, Any]:
    """Return `csv` options with the delimiter that gives the first rows one width. Ties go by suffix."""
    sample, cells_seen = [], 0
    with open_text(path, encoding) as file:
        for _, line in islice(numbered_lines(file, path), SAMPLED_ROWS):
            sample.append(line)
            cells_seen += max(map(line.count, ",;\t|"))
            if cells_seen > _SAMPLED_CELLS:
                break

    def fit(delimiter: str) -> float:
        rows = [cells for cells in csv.reader(sample, delimiter=delimiter) if filled_width(cells)]
        common_width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (1, 0)
        headed = len(rows) > 0 and len(rows[find_header(rows)]) > 1
        return count / len(rows) if common_width > 1 and headed else 0

    delimiters = ",;\t|" if content_suffix(path) == ".csv" else "\t,;|"
    declared = re.fullmatch(r'sep=([^"\0])\n', sample[0] if sample else "")
    delimiter = declared[1] if declared else max(delimiters, key=fit)
    if delimiter == "\t" and _has_bare_quotes(path, encoding):
        return {"delimiter": delimiter, "quoting": csv.QUOTE_NONE}
    header = next((line for line in sample if delimiter in line), "")
    spaced = delimiter not in "\t " and header.count(f"{delimiter} ") == header.count(delimiter) > 0
    return {"delimiter": delimiter, "skipinitialspace": spaced}


def _has_bare_quotes(path: Path, encoding: str | None) -> bool:
    """Return whether a TSV's quotes are text. Spreadsheets quote its cells, but most programs do not."""
    with open_text(path, encoding) as file, suppress(_BadQuote):
        cells = (cell for _, other in _parse_records(file, path, {"delimiter": "\t"}) for cell in other)
        return any("\t" in cell and "\n" in cell for cell in cells)  # it swallowed whole rows
    return True


def grid_to_rows(
    path: Path, records: Iterator[GridRow], unit: str, remedy: str, every_row: bool = False
) -> Iterator[Row]:
    """Yield the rows below the header. `remedy` ends the error for a row that is wider than the header.

    Empty rows, repeats of the header and a closing row of totals are left out, unless `every_row` is set.
    """
    records = dropwhile(lambda record: _is_empty(record[1]), records)
    if not every_row:
        records = (record for record in records if not _is_empty(record[1]))
    opening = []
    for number, cells in islice(records, SAMPLED_ROWS):
        if filled_width(cells) > limits.COLUMNS:
            raise DataError(f"{path}, {unit} {number}: more than the limit of {limits.COLUMNS:,} columns.")
        opening.append((number, cells))
    filled = [record for record in opening if not _is_empty(record[1])]
    if not filled:
        return
    header = find_header([cells for _, cells in filled])
    header_number, heading = filled[header]
    first = [record for record in opening if record[0] > header_number]
    names = _column_names(f"{path}, {unit} {header_number}", heading)
    if header:
        remark(path, f"passed over {header} {unit}(s) above the header")
    are_short = all(len(name) <= 40 and len(name.split()) <= 3 for name in names)
    has_header = are_short and any(map(is_standard_name, names))
    pending, repeats = None, 0  # a row waits until another shows that it is not the last
    for number, cells in chain(first, records):
        if not every_row and _repeats_header(cells, heading):
            repeats += 1
            continue
        if pending:
            yield pending
        fields = dict(zip(names, chain(cells, [""] * len(names)), strict=False))
        pending = Row(path, number, fields, unit, has_header)
        if len(cells) > len(names) and filled_width(cells) > len(names):
            raise pending.error(f"{len(cells)} cells, but the header has {len(names)}. {remedy}")
    if repeats:
        remark(path, f"left out {repeats:,} {unit}(s) that repeat the header")
    if pending is None:
        return
    others = [other for at, other in first if at != pending.number]
    if header and filled[header - 1][1][0].startswith(_FENCE) and cells == [_FENCE]:
        remark(path, f"left out the Markdown fence that closes it, {unit} {pending.number}")
    elif not every_row and _is_total(list(pending.fields.values()), others):
        remark(path, f"left out 1 closing row of totals, {unit} {pending.number}")
    else:
        yield pending


def _is_empty(cells: Sequence[str]) -> bool:
    """Return whether no cell holds anything. A lone `""` is not empty: programs write an empty text so."""
    return not filled_width(cells) and cells != [""]


def find_header(rows: Sequence[Sequence[str]]) -> int:
    """Return the index of the header among a grid's first rows.

    Titles above it fill one cell. So does the header of a single column, which the rows below show.
    """
    rows = [cells[:_SAMPLED_COLUMNS] for cells in rows]
    for index, cells in enumerate(rows[:_PREAMBLE_ROWS]):
        if _is_clearly_header(cells, rows[index + 1 :]):
            return index
        if any(map(is_standard_name, cells)) and (count_filled(cells) > 1 or count_filled(rows[-1]) < 2):
            break
    if is_standard_name(rows[0][0]):
        return 0
    for index, cells in enumerate(rows[:_TITLE_ROWS]):
        if count_filled(cells) > 1:
            below = rows[index:]
            alike = sum(len(other) == len(cells) for other in below) > 0.9 * len(below)
            return index if _could_be_names(cells) and alike else 0
    if any(count_filled(cells) > 1 for cells in rows):
        return 0
    first_cells = [normalize_name(cells[0][:40]) for cells in rows[:_TITLE_ROWS]]
    return first_cells.index("text") if "text" in first_cells else 0


def filled_width(cells: Sequence[str]) -> int:
    """Return the number of cells up to the last one that holds something."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _could_be_names(cells: Sequence[str]) -> bool:
    return all(len(cell) <= 40 and not cell.rstrip().endswith((".", "?", "!")) for cell in cells)


def _is_clearly_header(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Return whether cells name a text and a label. A row of data may say `question`, but so will others."""
    if not (_could_be_names(cells) and has_text_and_label(cells)) or any(map(is_numeral, cells)):
        return False
    pairs = (pair for other in below if other != cells for pair in zip(cells, other, strict=False))
    return not any(is_standard_name(name) and name == cell for name, cell in pairs)


def count_filled(cells: Sequence[str]) -> int:
    """Return the number of cells that hold something."""
    return sum(bool(cell.strip()) for cell in cells)


def _repeats_header(cells: list[str], heading: list[str]) -> bool:
    return cells[1:] == heading[1:] and filled_width(heading) > 1 and cells[0].lstrip("\ufeff") == heading[0]


def _column_names(place: str, cells: list[str]) -> list[str]:
    names = [cell.strip() or f"column {index + 1}" for index, cell in enumerate(cells[: filled_width(cells)])]
    for name, count in Counter(names).items():
        if count > 1:
            quoted = quote_data(repr(name[:40]))
            raise DataError(f"{place}: two columns are named {quoted}. Is the header missing?")
    return names


def _is_total(cells: list[str], others: list[list[str]]) -> bool:
    """Return whether a row is a word for "total" and then only numbers, which are not the others' labels."""
    filled = [(index, cell) for index, cell in enumerate(cells) if cell.strip()]
    title = normalize_name(filled[0][1]).rstrip(":") if filled else ""
    if not (len(cells) > 1 and others and _TOTAL.fullmatch(title)):
        return False
    numbers = filled[1:]
    if not all(is_numeral(cell) or isinstance(cell, UnreadableCell) for _, cell in numbers):
        return False
    return not numbers or any([cell] not in (other[at : at + 1] for other in others) for at, cell in numbers)
