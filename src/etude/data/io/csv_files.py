"""Rows of CSV and TSV.

From a grid of cells, as a spreadsheet has them, to rows: its header, and what is around its data.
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


def grid_rows(
    path: Path, records: Iterator[GridRow], unit: str, remedy: str, every_row: bool = False
) -> Iterator[Row]:
    """The rows below the header. `remedy` is for a row that is wider than the header.

    Empty rows, repeats of the header and a closing row of totals are left out, unless `every_row` is set.
    """
    records = dropwhile(lambda record: is_empty(record[1]), records)
    if not every_row:
        records = (record for record in records if not is_empty(record[1]))
    opening = [_within_limit(path, record, unit) for record in islice(records, SAMPLED_ROWS)]
    if not (filled := [record for record in opening if not is_empty(record[1])]):
        return
    header = find_header([cells for _, cells in filled])
    header_number, heading = filled[header]
    first = [record for record in opening if record[0] > header_number]
    names = _names(f"{path}, {unit} {header_number}", heading)
    if header:
        remark(path, f"passed over {header} {unit}(s) above the header")
    sure = any(map(is_standard_name, names)) and all(
        len(name) <= 40 and len(name.split()) <= 3 for name in names
    )
    held, repeats = None, 0  # a row is held until another shows that it is not the last
    for number, cells in chain(first, records):
        if not every_row and _repeats_header(cells, heading):
            repeats += 1
            continue
        if held:
            yield held
        fields = dict(zip(names, chain(cells, [""] * len(names)), strict=False))
        held = Row(path, number, fields, unit, sure)
        if len(cells) > len(names) and filled_width(cells) > len(names):
            raise held.error(f"{len(cells)} cells, but the header has {len(names)}. {remedy}")
    if repeats:
        remark(path, f"left out {repeats:,} {unit}(s) that repeat the header")
    if held is None:
        return
    others = [own for at, own in first if at != held.number]
    if header and filled[header - 1][1][0].startswith(_FENCE) and cells == [_FENCE]:
        remark(path, f"left out the Markdown fence that closes it, {unit} {held.number}")
    elif not every_row and _is_total(list(held.fields.values()), others):
        remark(path, f"left out 1 closing row of totals, {unit} {held.number}")
    else:
        yield held


def is_empty(cells: Sequence[str]) -> bool:
    """Whether no cell holds anything. A lone `""` is not empty: it is how programs write an empty text."""
    return not filled_width(cells) and cells != [""]


def find_header(rows: Sequence[Sequence[str]]) -> int:
    """Titles above it fill one cell. So does the header of a single column, which the rows below show."""
    rows = [cells[:_SAMPLED_COLUMNS] for cells in rows]
    for index, cells in enumerate(rows[:_PREAMBLE_ROWS]):
        if _is_plainly_header(cells, rows[index + 1 :]):
            return index
        if any(map(is_standard_name, cells)) and (_filled(cells) > 1 or _filled(rows[-1]) < 2):
            break
    if is_standard_name(rows[0][0]):
        return 0
    for index, cells in enumerate(rows[:_TITLE_ROWS]):
        if _filled(cells) > 1:
            below = rows[index:]
            alike = sum(len(other) == len(cells) for other in below) > 0.9 * len(below)
            return index if _could_be_names(cells) and alike else 0
    alone = all(_filled(cells) <= 1 for cells in rows)
    return next(
        (
            index
            for index, cells in enumerate(rows[:_TITLE_ROWS])
            if alone and normalize_name(cells[0][:40]) == "text"
        ),
        0,
    )


def filled_width(cells: Sequence[str]) -> int:
    """Up to the last that holds something."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)


def _could_be_names(cells: Sequence[str]) -> bool:
    return all(len(cell) <= 40 and not cell.rstrip().endswith((".", "?", "!")) for cell in cells)


def _is_plainly_header(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Even under notes of several cells. A row of data may say `question` too, but so will others."""
    if not (_could_be_names(cells) and has_text_and_label(cells)) or any(map(is_numeral, cells)):
        return False
    others = (other for other in below if other != cells)
    return not any(
        is_standard_name(own) and own == cell
        for other in others
        for own, cell in zip(cells, other, strict=False)
    )


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _within_limit(path: Path, record: GridRow, unit: str) -> GridRow:
    number, cells = record
    if filled_width(cells) > limits.COLUMNS:
        raise DataError(f"{path}, {unit} {number}: {limits.columns_problem()}.")
    return record


def _repeats_header(cells: list[str], heading: list[str]) -> bool:
    return filled_width(heading) > 1 and cells[1:] == heading[1:] and cells[0].lstrip("\ufeff") == heading[0]


def _names(place: str, cells: list[str]) -> list[str]:
    names = [cell.strip() or f"column {index + 1}" for index, cell in enumerate(cells[: filled_width(cells)])]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(
            f"{place}: two columns are named {quote_data(repr(repeated[0][:40]))}. Is the header missing?"
        )
    return names


def _is_total(cells: list[str], others: list[list[str]]) -> bool:
    """The word and then only numbers. If other rows have those too, they are more likely its labels."""
    filled = [(index, cell) for index, cell in enumerate(cells) if cell.strip()]
    if not (
        len(cells) > 1 and others and filled and _TOTAL.fullmatch(normalize_name(filled[0][1]).rstrip(":"))
    ):
        return False
    figures = filled[1:]
    if not all(is_numeral(cell) or isinstance(cell, UnreadableCell) for _, cell in figures):
        return False
    return not figures or any([cell] not in (own[at : at + 1] for own in others) for at, cell in figures)


_ANY_CELL = 2**31 - 1  # the record's limit comes first, and names the line
_SAMPLED_CELLS = 2**19  # each is parsed once for every delimiter


class _BadQuote(DataError):
    pass


def read_delimited(path: Path, encoding: str | None = None, every_row: bool = False) -> Iterator[Row]:
    csv.field_size_limit(_ANY_CELL)
    dialect = _dialect(path, encoding)
    with open_text(path, encoding, own_line_ends=True) as file:  # spans count those inside a cell
        remedy = f"Put quotes around a cell that holds {dialect['delimiter']!r}"
        records = _without_closing_blank_lines(_records(file, path, dialect))
        yield from grid_rows(path, records, "line", remedy, every_row)


def _records(file: TextIO, path: Path, dialect: dict[str, Any]) -> Iterator[GridRow]:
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


def _without_closing_blank_lines(records: Iterator[GridRow]) -> Iterator[GridRow]:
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
        rows = [cells for cells in csv.reader(sample, delimiter=delimiter) if filled_width(cells)]
        usual, count = Counter(map(len, rows)).most_common(1)[0] if rows else (1, 0)
        headed = len(rows) > 0 and len(rows[find_header(rows)]) > 1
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
