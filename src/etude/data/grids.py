"""From a grid of cells, as a spreadsheet has them, to rows: its header, and what is around its data."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile, islice
from pathlib import Path

from etude.data import limits
from etude.data.columns import is_usual, names_text_and_label
from etude.data.numerals import is_numeral
from etude.data.remarks import remark
from etude.data.rows import Row, Unreadable, plain_name
from etude.errors import DataError
from etude.privacy import quoted

Record = tuple[int, list[str]]  # its line or row, and its cells
SAMPLED_ROWS = 200
_SAMPLED_COLUMNS = 1024  # enough to tell a header from a title
_TITLE_ROWS = 6
_PREAMBLE_ROWS = 20
_FENCE = "```"
_TOTAL = re.compile(r"(grand)?totals?|sum|summe|gesamt|totale|totaal|итого|всего|合计|总计|合計")


def grid_rows(
    path: Path, records: Iterator[Record], unit: str, remedy: str, every_row: bool = False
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
    header = header_among([cells for _, cells in filled])
    header_number, heading = filled[header]
    first = [record for record in opening if record[0] > header_number]
    names = _names(f"{path}, {unit} {header_number}", heading)
    if header:
        remark(path, f"passed over {header} {unit}(s) above the header")
    sure = any(map(is_usual, names)) and all(len(name) <= 40 and len(name.split()) <= 3 for name in names)
    held, repeats = None, 0  # a row is held until another shows that it is not the last
    for number, cells in chain(first, records):
        if not every_row and _repeats_header(cells, heading):
            repeats += 1
            continue
        if held:
            yield held
        fields = dict(zip(names, chain(cells, [""] * len(names)), strict=False))
        held = Row(path, number, fields, unit, sure)
        if len(cells) > len(names) and width(cells) > len(names):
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
    return not width(cells) and cells != [""]


def header_among(rows: Sequence[Sequence[str]]) -> int:
    """Titles above it fill one cell. So does the header of a single column, which the rows below show."""
    rows = [cells[:_SAMPLED_COLUMNS] for cells in rows]
    for index, cells in enumerate(rows[:_PREAMBLE_ROWS]):
        if _is_plainly_header(cells, rows[index + 1 :]):
            return index
        if any(map(is_usual, cells)) and (_filled(cells) > 1 or _filled(rows[-1]) < 2):
            break
    if is_usual(rows[0][0]):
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
            if alone and plain_name(cells[0][:40]) == "text"
        ),
        0,
    )


def width(cells: Sequence[str]) -> int:
    """Up to the last that holds something."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)


def _could_be_names(cells: Sequence[str]) -> bool:
    return all(len(cell) <= 40 and not cell.rstrip().endswith((".", "?", "!")) for cell in cells)


def _is_plainly_header(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Even under notes of several cells. A row of data may say `question` too, but so will others."""
    if not (_could_be_names(cells) and names_text_and_label(cells)) or any(map(is_numeral, cells)):
        return False
    others = (other for other in below if other != cells)
    return not any(
        is_usual(own) and own == cell for other in others for own, cell in zip(cells, other, strict=False)
    )


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _within_limit(path: Path, record: Record, unit: str) -> Record:
    number, cells = record
    if width(cells) > limits.COLUMNS:
        raise DataError(f"{path}, {unit} {number}: {limits.columns_problem()}.")
    return record


def _repeats_header(cells: list[str], heading: list[str]) -> bool:
    return width(heading) > 1 and cells[1:] == heading[1:] and cells[0].lstrip("\ufeff") == heading[0]


def _names(place: str, cells: list[str]) -> list[str]:
    names = [cell.strip() or f"column {index + 1}" for index, cell in enumerate(cells[: width(cells)])]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(
            f"{place}: two columns are named {quoted(repr(repeated[0][:40]))}. Is the header missing?"
        )
    return names


def _is_total(cells: list[str], others: list[list[str]]) -> bool:
    """The word and then only numbers. If other rows have those too, they are more likely its labels."""
    filled = [(index, cell) for index, cell in enumerate(cells) if cell.strip()]
    if not (len(cells) > 1 and others and filled and _TOTAL.fullmatch(plain_name(filled[0][1]).rstrip(":"))):
        return False
    figures = filled[1:]
    if not all(is_numeral(cell) or isinstance(cell, Unreadable) for _, cell in figures):
        return False
    return not figures or any([cell] not in (own[at : at + 1] for own in others) for at, cell in figures)
