"""Writing rows as an Excel workbook, in which text stays text."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from etude.data import limits
from etude.data.numerals import Numeral
from etude.data.remarks import remark
from etude.errors import InputError
from etude.files import shown

_CELL_CHARS = 32767
_COLUMNS = 2**14
_EXACT = 10**15  # Excel keeps fifteen digits
_CUT = " [cut]"
# What XML cannot hold or would change, and an underscore that would be taken for the start of an escape.
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


def write_workbook(scratch: Path, path: Path, names: Sequence[str], grid: Iterable[Sequence[Any]]) -> None:
    """Write rows of `workbook_value`s to `scratch`, which will be called `path`.

    Rows that one sheet cannot hold go on in the next.
    """
    from openpyxl import Workbook

    if len(names) > _COLUMNS:
        raise _too_large(path, f"more than {_COLUMNS:,} columns")
    book, header, cut = Workbook(write_only=True), [workbook_value(name, path) for name in names], 0

    def new_sheet() -> Any:
        sheet = book.create_sheet()
        _append(sheet, header)
        return sheet

    sheet = new_sheet()
    for index, values in enumerate(grid):
        if index and index % (limits.SHEET_ROWS - 1) == 0:
            sheet = new_sheet()
        _append(sheet, values)
        cut += sum(map(_was_cut, values))
    book.save(scratch)
    if cut:
        remark(path, f"cut {cut:,} text(s) short, since a cell holds {_CELL_CHARS:,} characters")


def workbook_value(value: Any, path: Path) -> Any:
    """A value as a cell can hold it: a number, a text or None. `path` names the workbook in an error."""
    if isinstance(value, Numeral) and not re.match(r"-?0\d|.*inf|nan", value):
        value = json.loads(value)  # it came from a workbook as a number
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or (isinstance(value, int) and abs(value) < _EXACT):
        return value
    structured = isinstance(value, list | dict)
    text = json.dumps(value, ensure_ascii=False, default=str) if structured else str(value)
    text = _UNWRITABLE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
    if len(units := text.encode("utf-16-le")) <= 2 * _CELL_CHARS:
        return text
    if structured:
        raise _too_large(path, f"a list of more than {_CELL_CHARS:,} characters")
    return units[: 2 * (_CELL_CHARS - len(_CUT))].decode("utf-16-le", errors="ignore") + _CUT


def _was_cut(value: Any) -> bool:
    return isinstance(value, str) and value.endswith(_CUT) and 2 * len(value) >= _CELL_CHARS


def _append(sheet: Any, values: Sequence[Any]) -> None:
    sheet.append([_text_cell(sheet, value) if isinstance(value, str) else value for value in values])


def _text_cell(sheet: Any, text: str) -> Any:
    from openpyxl.cell import WriteOnlyCell

    cell = WriteOnlyCell(sheet, str(text))
    cell.data_type = "s"  # openpyxl takes `=1+1` for a formula, and `#N/A` for an error
    if text.lstrip().startswith(("=", "+", "-", "@")):
        cell.quotePrefix = True  # or editing the cell would make it one
    return cell


def _too_large(path: Path, what: str) -> InputError:
    return InputError(f"Cannot write {shown(path)}: Excel cannot hold {what}. Write .jsonl or .parquet.")
