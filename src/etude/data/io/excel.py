"""Reading an Excel workbook as the text that its CSV would hold, and writing one where text stays text."""

import datetime
import json
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from etude.data.io import limits
from etude.data.io.columns import is_standard_name
from etude.data.io.csv_files import (
    SAMPLED_ROWS,
    GridRow,
    count_filled,
    filled_width,
    find_header,
    grid_to_rows,
)
from etude.data.io.rows import Numeral, Row, UnreadableCell, format_names, remark
from etude.data.io.text_files import open_seekable
from etude.errors import DataError, InputError
from etude.utils.files import display_path
from etude.utils.logging import quote_data

T = TypeVar("T")
# What XML cannot hold, and the underscore that guards a text such as `_x0020_`. No program escapes anything
# else, and some write that text with no guard, so any other code is what the user typed.
_ESCAPED = re.compile(r"_x((?i:00[0189][0-9A-F]|005F|007F|D[89A-F][0-9A-F]{2}|FFF[EF]))_")
_UNCOMPUTED = "a formula with no stored value. Open the workbook in a spreadsheet program and save it"

_CELL_CHARS = 32767
_MAX_COLUMNS = 2**14
_EXACT = 10**15  # Excel keeps fifteen digits
_CUT = " [cut]"
# What XML cannot hold or would change, and an underscore that would be taken for the start of an escape.
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


class _SheetPreview(NamedTuple):
    """What a sheet's first rows show. The greatest preview is the likeliest sheet of data."""

    standard_names: int  # among its columns
    several_columns: bool
    rows: int
    name: str


def read_workbook(path: Path, every_row: bool = False) -> Iterator[Row]:
    """Yield the rows of the workbook's sheet of data. `every_row` is as for `read_table`."""
    with open_seekable(path, b"PK") as file:
        _translate_errors(path, _check_size, file, path)
        book = _Workbook(file, path)
        name = _find_data_sheet(book, path)
        if name is not None:
            records = _with_empty_rows(book.records(name))
            yield from grid_to_rows(path, records, "row", "Give every column a name", every_row)


def _with_empty_rows(records: Iterator[GridRow]) -> Iterator[GridRow]:
    """Yield a sheet's filled rows, and the empty ones between them."""
    previous = 0
    for number, cells in records:
        yield from ((empty, []) for empty in range(previous + 1, number))
        yield number, cells
        previous = number


class _Workbook:
    """A workbook that is open for streaming."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._path = path
        self._load = partial(_translate_errors, path, _load_workbook, file)
        self._values, self._formulas = self._load(values=True), None
        self.hidden = {sheet.title: sheet.sheet_state != "visible" for sheet in self._values.worksheets}

    def records(self, name: str) -> Iterator[GridRow]:
        """Yield a sheet's filled rows, padded to the width of the first ones, so that a header is found."""
        records = self._records(name)
        opening = list(islice(records, SAMPLED_ROWS))
        widest = max((len(cells) for _, cells in opening), default=0)
        for part in (opening, records):
            yield from ((number, cells + [""] * (widest - len(cells))) for number, cells in part)

    def _records(self, name: str) -> Iterator[GridRow]:
        from openpyxl.cell.read_only import EMPTY_CELL

        formulas = None
        for number, row in self._rows(self._values, name):
            cells = [_cell_text(cell) for cell in row]
            # Among the values, a formula that nothing has computed looks like an empty cell.
            stored = ((at, cell) for at, cell in enumerate(row) if cell is not EMPTY_CELL)
            empty = [at for at, cell in stored if cell.value is None and cell.data_type == "n"]
            if empty:
                self._formulas = self._formulas or self._load(values=False)
                formulas = formulas or self._rows(self._formulas, name)
                twin = next(other for at, other in formulas if at == number)
                for at in empty:
                    cells[at] = UnreadableCell.of("=", _UNCOMPUTED) if twin[at].data_type == "f" else ""
            if sum(map(len, cells)) > limits.RECORD:
                raise DataError(f"{self._path}, row {number}: {limits.record_problem()}.")
            if filled := filled_width(cells):
                yield number, cells[:filled]

    def _rows(self, book: Any, name: str) -> Iterator[tuple[int, Sequence[Any]]]:
        book[name].reset_dimensions()  # some programs state too small a range, which would lose rows
        rows = enumerate(book[name].iter_rows(), start=1)
        while some := _translate_errors(self._path, lambda: list(islice(rows, SAMPLED_ROWS))):
            if some[-1][0] > limits.SHEET_ROWS:
                raise DataError(f"{self._path}: a sheet has more than Excel's {limits.SHEET_ROWS:,} rows.")
            yield from some


def _load_workbook(file: IO[bytes], values: bool) -> Any:
    """Open a workbook with its texts as stored. openpyxl would undo only one kind of escape in them."""
    from openpyxl.cell.text import Text
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
    from openpyxl.xml.functions import iterparse

    class Reader(ExcelReader):  # type: ignore[misc]
        def read_strings(self) -> None:
            """Read the workbook's table of shared texts, leaving their escapes as they are."""
            part = self.package.find(SHARED_STRINGS)
            if part is None:
                return
            with self.archive.open(part.PartName.removeprefix("/")) as xml:
                for _, element in iterparse(xml):
                    if element.tag == f"{{{SHEET_MAIN_NS}}}si":
                        self.shared_strings.append(Text.from_tree(element).content)
                        element.clear()

    reader = Reader(file, read_only=True, data_only=values, keep_links=False)
    reader.read()
    return reader.wb


def _translate_errors(path: Path, read: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `read`, and turn whatever openpyxl raises into a `DataError`."""
    with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
        try:
            return read(*args, **kwargs)
        except DataError:
            raise
        except Exception as error:  # damaged XML makes openpyxl raise anything
            cause = quote_data(str(error).partition("\n")[0][:200].rstrip(".") or type(error).__name__)
            raise DataError(
                f"Cannot read {path} as a workbook: {cause}. Save it as CSV, or as .xlsx with no password."
            ) from None


def _check_size(file: IO[bytes], path: Path) -> None:
    """Refuse a workbook that expands too far. `zipfile` gives no more of a part than its declared size."""
    with zipfile.ZipFile(file) as archive:
        unpacked = sum(part.file_size for part in archive.infolist())
    if limits.expands_too_far(path.stat().st_size, unpacked):
        raise DataError(f"{path}: {limits.expansion_problem()}. Save it as CSV.")
    if unpacked > limits.WORKBOOK_BYTES:
        raise DataError(
            f"{path}: it unpacks to more than the limit of {limits.WORKBOOK_BYTES:,} bytes. Save it as CSV."
        )


def _find_data_sheet(book: _Workbook, path: Path) -> str | None:
    """Return the sheet of data among covers and legends. Tables are never joined: one may be a test set."""
    if len(book.hidden) == 1:
        return next(iter(book.hidden))
    filled = list(filter(None, (_preview_sheet(book, name) for name in book.hidden)))
    visible = [sheet for sheet in filled if not book.hidden[sheet.name]] or filled
    tables = [sheet for sheet in visible if sheet.rows] or visible
    if not tables:
        return None
    best = max(tables)
    larger = [sheet for sheet in tables if sheet.several_columns and sheet.rows > best.rows]
    rivals = [sheet.name for sheet in tables if sheet[:2] == best[:2] or sheet in larger]
    if len(rivals) > 1:
        raise DataError(
            f"{path} has tables on several sheets: {format_names(rivals)}. "
            "Hide the others, or save the one you mean as a file of its own."
        )
    if others := [sheet.name for sheet in filled if sheet is not best]:
        remark(path, f"read the sheet {best.name!r}, and not {format_names(others)}")
    return best.name


def _preview_sheet(book: _Workbook, name: str) -> _SheetPreview | None:
    rows = [cells for _, cells in islice(book.records(name), SAMPLED_ROWS)]
    if not rows:
        return None
    header = find_header(rows)
    several = count_filled(rows[header]) > 1
    return _SheetPreview(sum(map(is_standard_name, rows[header])), several, len(rows) - header - 1, name)


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return UnreadableCell.of(str(value), "a spreadsheet's error, and no value")
    if isinstance(value, str):
        return _ESCAPED.sub(lambda code: chr(int(code[1], 16)), value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if value % 1 or (abs(value) >= 1e16 and isinstance(value, float)):
            return Numeral(value)
        return Numeral(str(int(value)).zfill(_zero_padding(cell)))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _zero_padding(cell: Any) -> int:
    """Return the digits that a cell's format pads to. The format `00` is how a sheet keeps a code like 01."""
    try:
        return len(cell.number_format) if set(cell.number_format) == {"0"} else 0
    except (IndexError, TypeError):  # a style that the workbook does not define
        return 0


def write_workbook(scratch: Path, path: Path, names: Sequence[str], grid: Iterable[Sequence[Any]]) -> None:
    """Write rows of `to_cell_value`s to `scratch`, which will be called `path`.

    Rows that one sheet cannot hold go on in the next.
    """
    from openpyxl import Workbook

    if len(names) > _MAX_COLUMNS:
        raise _too_large_error(path, f"more than {_MAX_COLUMNS:,} columns")
    book, header, cut = Workbook(write_only=True), [to_cell_value(name, path) for name in names], 0

    sheet = book.create_sheet()
    _append(sheet, header)
    for index, values in enumerate(grid):
        if index and index % (limits.SHEET_ROWS - 1) == 0:
            sheet = book.create_sheet()
            _append(sheet, header)
        _append(sheet, values)
        cut += sum(isinstance(v, str) and v.endswith(_CUT) and 2 * len(v) >= _CELL_CHARS for v in values)
    book.save(scratch)
    if cut:
        remark(path, f"cut {cut:,} text(s) short, since a cell holds {_CELL_CHARS:,} characters")


def to_cell_value(value: Any, path: Path) -> Any:
    """Return a value as a cell can hold it: a number, a text or None. `path` names the workbook in errors."""
    if isinstance(value, Numeral) and not re.match(r"-?0\d|.*inf|nan", value):
        value = json.loads(value)  # it came from a workbook as a number
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or (isinstance(value, int) and abs(value) < _EXACT):
        return value
    structured = isinstance(value, list | dict)
    text = json.dumps(value, ensure_ascii=False, default=str) if structured else str(value)
    text = _UNWRITABLE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
    units = text.encode("utf-16-le")  # Excel counts in these
    if len(units) <= 2 * _CELL_CHARS:
        return text
    if structured:
        raise _too_large_error(path, f"a list of more than {_CELL_CHARS:,} characters")
    return units[: 2 * (_CELL_CHARS - len(_CUT))].decode("utf-16-le", errors="ignore") + _CUT


def _append(sheet: Any, values: Sequence[Any]) -> None:
    sheet.append([_text_cell(sheet, value) if isinstance(value, str) else value for value in values])


def _text_cell(sheet: Any, text: str) -> Any:
    from openpyxl.cell import WriteOnlyCell

    cell = WriteOnlyCell(sheet, str(text))
    cell.data_type = "s"  # openpyxl takes `=1+1` for a formula, and `#N/A` for an error
    if text.lstrip().startswith(("=", "+", "-", "@")):
        cell.quotePrefix = True  # or editing the cell would make it one
    return cell


def _too_large_error(path: Path, what: str) -> InputError:
    name = display_path(path)
    return InputError(f"Cannot write {name}: Excel cannot hold {what}. Write .jsonl or .parquet.")
