"""A row of a user's table, and the parsing of what people and programs put in its cells.

Readers also leave remarks here about what they guessed or skipped. Those are collected and not logged at
once, since a file may be opened many times, and a corpus's remarks are cached with it.
"""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from etude.data.io import limits
from etude.errors import DataError
from etude.utils.logging import logger, quote_data

RECORDING = "recording"  # the unit of a row that is a whole file

Item = TypeVar("Item")
CHUNK_ROWS = 2048
_MAX_CHUNK_BYTES = 2**24
_NUMBER_BYTES = 32  # a Python float, and its place in a list

Remark = tuple[Path, str]
_MAX_FILES_NAMED = 5
_remarks: ContextVar[dict[Remark, None] | None] = ContextVar("remarks", default=None)

_SPACED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([ '’]\d{3})+([.,]\d+)?")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234
_WITH_MARK = {  # by the decimal mark
    ".": re.compile(r"[+-]?([1-9]\d{0,2}(,\d{3})+(\.\d*)?|\d*\.\d+([eE][+-]?\d+)?)"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+(,\d*)?|\d+,\d+([eE][+-]?\d+)?)"),
}
_OTHER_MARK = {".": ",", ",": "."}

_BRACKETED = re.compile(r"\[(.*)\]|\((.*)\)|\{(.*)\}", re.DOTALL)
_ITEM = re.compile(r"""'([^'\\]*)'|"([^"\\]*)"|(-?\d+\.?\d*)""")


class UnreadableCell(str):
    """A workbook's cell that has no value. It is an error only in a column that is read."""

    problem: str

    @classmethod
    def of(cls, text: str, problem: str) -> "UnreadableCell":
        """Create a cell that shows `text`, and whose error says that it holds `problem`."""
        cell = cls(text)
        cell.problem = problem
        return cell


class Numeral(str):
    """The text of a cell that a workbook holds as a number, so that its point is a decimal one."""

    __slots__ = ()


@dataclass(slots=True)  # a frozen one takes four times as long to create
class Row:
    """One row of a table, which knows where it came from for the sake of error messages.

    Columns are looked up by their exact name, or else by `normalize_name`. Where a method takes a `key`, that
    is the setting that chose the column, which an error tells the user to change.
    """

    path: Path
    number: int
    fields: dict[str, Any]
    unit: str = "line"  # what `number` counts
    headed: bool = True  # False if the names of the fields could be a first row of data

    @property
    def is_recording(self) -> bool:
        """Whether its path is a recording itself, and not a table that names one."""
        return self.unit == RECORDING

    @property
    def place(self) -> str:
        """The file and the line or row, for a message."""
        return str(self.path) if self.is_recording else f"{self.path}, {self.unit} {self.number}"

    def format_columns(self, *columns: str) -> str:
        """List these columns, or all of them, for a message."""
        names = format_names(columns or self.fields)
        return names if self.headed else quote_data(names)

    def has(self, column: str) -> bool:
        """Return whether the row has this column."""
        return column in self.fields or match_name(self.fields, column) is not None

    def value(self, column: str, key: str | None = None) -> Any:
        """Return a cell's value, or raise if the column is missing or the cell is unreadable."""
        name = column if column in self.fields else match_name(self.fields, column)
        if name is None:
            remedy = f". Set {key}" if key else ""
            raise self.error(f"no field {column!r}; it has {self.format_columns()}{remedy}")
        value = self.fields[name]
        if isinstance(value, UnreadableCell):
            raise self.error(f"{self.format_columns(name)} holds {value.problem}")
        return value

    def text(self, column: str, key: str | None = None) -> str:
        """Return a cell that must hold text. A null gives an empty string."""
        return self.as_text(self.value(column, key), column)

    def as_text(self, value: Any, column: str) -> str:
        """Check that a value from `column` is valid text or null, and return it with Unix line ends."""
        if value is not None and not isinstance(value, str):
            raise self.error(f"{self.format_columns(column)} should be a string, not {quote_value(value)}")
        if value and not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise self.error(f"{self.format_columns(column)} holds half of a surrogate pair") from None
        return (value or "").replace("\r\n", "\n")

    def as_answer(self, value: Any, column: str) -> str:
        """Return what `as_text` does, but also take a number, which a table makes of an answer such as 7."""
        if isinstance(value, int | float):
            return "" if is_blank(value) else str(value).removesuffix(".0")
        return self.as_text(value, column)

    def items(self, column: str, key: str | None = None) -> list[Any]:
        """Return a cell that must hold or spell a list."""
        value = self.value(column, key)
        items = as_list(value)
        if items is not None:
            return items
        problem = f"not {quote_value(value)}"
        if isinstance(value, str) and len(value) > limits.PYTHON_LIST:
            problem = f"and above {limits.PYTHON_LIST:,} characters it must be spelled as JSON"
        raise self.error(f"{self.format_columns(column)} should be a list, {problem}")

    def error(self, problem: str) -> DataError:
        """Return an error that names this row's place."""
        return DataError(f"{self.place}: {problem}.")


@contextmanager
def naming_place(place: str) -> Iterator[None]:
    """Put a row's place before the message of any `DataError` in the block."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{place}: {str(error).rstrip('.')}.") from None


def as_list(value: Any) -> list[Any] | None:
    """Return a list, or the one that a cell spells as JSON or Python does, or else None."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        for parse in (json.loads, _parse_python_list):
            try:
                items = list(parse(value.strip()))
                return None if limits.is_too_deep(items) else items
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value if isinstance(value, list) else None


def _parse_python_list(text: str) -> Any:
    if re.search(r"""(?<=[^\[(,:\s\\])['"]\s+['"]""", text):  # NumPy's, whose items Python would join
        raise ValueError
    if len(text) > limits.PYTHON_LIST:
        raise ValueError
    with warnings.catch_warnings(action="ignore"):  # about the escapes in it, quoting them
        items = ast.literal_eval(text)
    json.dumps(items)  # raises for sets, bytes and all else that no table means
    return items


def is_blank(value: Any) -> bool:
    """Return whether a cell is null, NaN or only white space."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


@lru_cache(2**12)
def normalize_name(name: str) -> str:
    """Return a column's name without case or separators: `Sentence 1` and `sentence_1` are one column."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def match_name(names: Iterable[str], target: str) -> str | None:
    """Return the one of `names` that is `target`, exactly or once both are normalized."""
    names = list(names)
    matches = (name for name in names if normalize_name(name) == normalize_name(target))
    return target if target in names else next(matches, None)


def format_names(names: Iterable[str], most: int = 12) -> str:
    """List the first few names for a message."""
    names = list(names)
    shown = ", ".join(repr(name[:40]) for name in names[:most]) or "none"
    return f"{shown}, ..." if len(names) > most else shown


def quote_value(value: Any) -> str:
    """Return the start of a value as JSON for a message, unless the data is confidential."""
    return quote_data(json.dumps(value, ensure_ascii=False, default=str)[:40])


def sample_evenly(rows: Sequence[Item], count: int) -> Sequence[Item]:
    """Return evenly spaced rows: all of a short table, and otherwise from `count` to twice as many."""
    return rows[:: max(1, len(rows) // count)]


def iter_chunks(
    rows: Iterable[Item], fields: Callable[[Item], Any], most: int = CHUNK_ROWS, most_bytes: int | None = None
) -> Iterator[list[Item]]:
    """Yield lists of `most` rows, or of fewer where their `fields` hold long texts, vectors or recordings."""
    chunk: list[Item] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += _rough_bytes(fields(row))
        if len(chunk) >= most or size >= (most_bytes or _MAX_CHUNK_BYTES):
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _rough_bytes(value: Any) -> int:
    if isinstance(value, (str, bytes)):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(_rough_bytes, value.values()))
    if isinstance(value, list) and value:
        return _NUMBER_BYTES * len(value) if isinstance(value[0], float) else sum(map(_rough_bytes, value))
    return _NUMBER_BYTES


def remark(path: Path, text: str) -> None:
    """Note something about a file. It must not quote the data, since a confidential run may repeat it."""
    kept = _remarks.get()
    if kept is not None:
        kept[path, text] = None


@contextmanager
def collect_remarks() -> Iterator[dict[Remark, None]]:
    """Collect the remarks made within the block, in order and each once."""
    kept: dict[Remark, None] = {}
    token = _remarks.set(kept)
    try:
        yield kept
    finally:
        _remarks.reset(token)


@contextmanager
def logging_remarks() -> Iterator[None]:
    """Log the remarks made within the block when it ends."""
    with collect_remarks() as kept:
        try:
            yield
        finally:  # a guess may be what explains an error
            log_remarks(kept)


def log_remarks(remarks: Iterable[Remark]) -> None:
    """Log remarks as warnings. A folder of files that were all saved alike gets only a few lines."""
    counts: Counter[str] = Counter()
    for path, text in remarks:
        counts[text] += 1
        if counts[text] <= _MAX_FILES_NAMED:
            logger.warning(f"{path}: {text}")
    for text, count in counts.items():
        if count > _MAX_FILES_NAMED:
            logger.warning(f"{count - _MAX_FILES_NAMED:,} more file(s): {text}")


def parse_number(value: Any, mark: str | None = None) -> float | None:
    """Parse a number as people write it, with a decimal point or comma and thousands set apart.

    `mark` is the column's decimal mark. Without one, 1.234 is a fraction and 1,234 is no number.
    """
    text = _normalize_number(value)
    if _AMBIGUOUS.fullmatch(text):
        if not (mark and _is_text_cell(value)):
            mark = "." if "." in text else None
    else:
        mark = _detect_mark(text)
    try:
        number = float(text.replace(_OTHER_MARK[mark], "").replace(mark, ".") if mark else text)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in text else None


def is_numeral(value: Any) -> bool:
    """Return whether a cell can be read as a number."""
    return parse_number(value, ".") is not None


def is_ambiguous(value: Any) -> bool:
    """Return whether a number's value depends on the decimal mark, as that of 1,234 does."""
    return _is_text_cell(value) and bool(_AMBIGUOUS.fullmatch(_normalize_number(value)))


def find_decimal_mark(values: Iterable[Any]) -> str | None:
    """Return a column's decimal mark, if the numbers that can be read in only one way agree on it."""
    texts = {_normalize_number(value) for value in values if _is_text_cell(value)}
    either = set(filter(_AMBIGUOUS.fullmatch, texts))
    marks = set(filter(None, map(_detect_mark, texts - either)))
    if not marks and any(re.fullmatch(r"[+-]?[1-9]\d\d", text) for text in texts):
        # A format that kept the zero in 12.500 would not have written a bare 750.
        marks = {_OTHER_MARK[text[-4]] for text in either if text.endswith("0")}
    return marks.pop() if len(marks) == 1 else None


def _is_text_cell(value: Any) -> bool:
    return isinstance(value, str) and not isinstance(value, Numeral)


def _detect_mark(text: str) -> str | None:
    return next((mark for mark, form in _WITH_MARK.items() if form.fullmatch(text)), None)


def _normalize_number(value: Any) -> str:
    text = " ".join(unicodedata.normalize("NFKC", str(value)).split()).replace("−", "-")
    return re.sub("[ '’]", "", text) if _SPACED_THOUSANDS.fullmatch(text) else text


def parse_printed_list(text: str, lone_names: bool = False) -> list[str] | None:
    """Parse a list as data frames print it into a CSV, where it is neither JSON nor a Python list.

    That is NumPy's `['a' 'b']` or `[3 12]`, a tuple, a set, or Spark's `[a, b]`. `[a]` and `(1)` may be the
    names of classes, and count as lists only with `lone_names`.
    """
    match = _BRACKETED.fullmatch(text.strip())
    if not match:
        return None
    inside = next(group for group in match.groups() if group is not None)
    if not _ITEM.sub("", inside).strip(", \n"):
        items = [first or second or number for first, second, number in _ITEM.findall(inside)]
        is_name = inside.strip().isdigit()
        return items if lone_names or not is_name else None
    if match[1] is not None and (lone_names or "," in inside) and not re.search(r"[\[\]]", inside):
        return [item.strip() for item in inside.split(",")]
    return None
