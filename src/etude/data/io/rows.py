"""A row of a user's table, which knows its place for error messages.

Taking a stream of rows a few at a time, so that memory does not grow with the file.

What a reader guessed or passed over, on its way to whoever asked for the file.

Numbers as people write them: with a decimal point or comma, and with their thousands set apart.

Lists of labels as data frames print them into a CSV, where they are neither JSON nor a Python list.
"""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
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


class UnreadableCell(str):
    """A workbook's cell that has no value. It is a fault only in a column that is read."""

    problem: str

    @classmethod
    def of(cls, text: str, problem: str) -> "UnreadableCell":
        cell = cls(text)
        cell.problem = problem
        return cell


@dataclass(frozen=True, slots=True)
class Row:
    path: Path
    number: int
    fields: dict[str, Any]
    unit: str = "line"  # what `number` counts
    headed: bool = True  # False if the names of the fields could be a first row of data

    @property
    def is_recording(self) -> bool:
        """Whether its path is the recording itself, and not a table that names one."""
        return self.unit == RECORDING

    @property
    def place(self) -> str:
        return str(self.path) if self.is_recording else f"{self.path}, {self.unit} {self.number}"

    def format_columns(self, *columns: str) -> str:
        """For a message: these columns, or all."""
        names = format_names(columns or self.fields)
        return names if self.headed else quote_data(names)

    def has(self, column: str) -> bool:
        return column in self.fields or match_name(self.fields, column) is not None

    def value(self, column: str, key: str | None = None) -> Any:
        """`key` is the setting that chose the column."""
        name = column if column in self.fields else match_name(self.fields, column)
        if name is None:
            raise self.error(
                f"no field {column!r}; it has {self.format_columns()}" + (f". Set {key}" if key else "")
            )
        if isinstance(value := self.fields[name], UnreadableCell):
            raise self.error(f"{self.format_columns(name)} holds {value.problem}")
        return value

    def text(self, column: str, key: str | None = None) -> str:
        """A null counts as no text."""
        return self.as_text(self.value(column, key), column)

    def as_text(self, value: Any, column: str) -> str:
        if not isinstance(value, str | None):
            raise self.error(f"{self.format_columns(column)} should be a string, not {quote_value(value)}")
        if value and not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise self.error(f"{self.format_columns(column)} holds half of a surrogate pair") from None
        return (value or "").replace("\r\n", "\n")

    def items(self, column: str, key: str | None = None) -> list[Any]:
        items = as_list(value := self.value(column, key))
        if items is None:
            if isinstance(value, str) and len(value) > limits.PYTHON_LIST:
                raise self.error(
                    f"{self.format_columns(column)} should be a list, and above "
                    f"{limits.PYTHON_LIST:,} characters "
                    "it must be spelled as JSON"
                )
            raise self.error(f"{self.format_columns(column)} should be a list, not {quote_value(value)}")
        return items

    def error(self, problem: str) -> DataError:
        return DataError(f"{self.place}: {problem}.")


def as_list(value: Any) -> list[Any] | None:
    """A list, or a cell that spells one as JSON or Python does."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        for parse in (json.loads, _python_list):
            try:
                items = list(parse(value.strip()))
                return None if limits.is_too_deep(items) else items
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value if isinstance(value, list) else None


def _python_list(text: str) -> Any:
    if re.search(r"""(?<=[^\[(,:\s\\])['"]\s+['"]""", text):  # NumPy's, whose items Python would join
        raise ValueError
    if len(text) > limits.PYTHON_LIST:
        raise ValueError
    with warnings.catch_warnings(action="ignore"):  # about the escapes in it, quoting them
        items = ast.literal_eval(text)
    json.dumps(items)  # raises for sets, bytes and all else that no table means
    return items


def is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


@lru_cache(2**12)
def normalize_name(name: str) -> str:
    """`Sentence 1`, `sentence_1` and `sentence1` are one column."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def match_name(names: Iterable[str], wanted: str) -> str | None:
    names = list(names)
    return (
        wanted
        if wanted in names
        else next((n for n in names if normalize_name(n) == normalize_name(wanted)), None)
    )


def format_names(names: Iterable[str] | Mapping[str, Any], most: int = 12) -> str:
    names = list(names)
    return ", ".join(repr(name[:40]) for name in names[:most]) + ", ..." * (len(names) > most) or "none"


def quote_value(value: Any) -> str:
    """A piece of the data, for a message."""
    return quote_data(json.dumps(value, ensure_ascii=False, default=str)[:40])


Item = TypeVar("Item")
CHUNK_ROWS = 2048
_MOST_BYTES = 2**24
_NUMBER_BYTES = 32  # a Python float, and its place in a list


def iter_chunks(
    rows: Iterable[Item], fields: Callable[[Item], Mapping[str, Any]], most: int = CHUNK_ROWS
) -> Iterator[list[Item]]:
    """Lists of `most` rows, or of fewer where their `fields` hold long texts, vectors or recordings."""
    chunk: list[Item] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += _rough_bytes(fields(row))
        if len(chunk) >= most or size >= _MOST_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _rough_bytes(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(_rough_bytes, value.values()))
    if isinstance(value, list) and value:
        return _NUMBER_BYTES * len(value) if isinstance(value[0], float) else sum(map(_rough_bytes, value))
    return _NUMBER_BYTES


Remark = tuple[Path, str]
_FILES_NAMED = 5
_kept: ContextVar[dict[Remark, None] | None] = ContextVar("remarks", default=None)


def remark(path: Path, text: str) -> None:
    """It must not quote the data: remarks are cached, and a confidential run may repeat them."""
    if (kept := _kept.get()) is not None:
        kept[path, text] = None


@contextmanager
def collecting() -> Iterator[dict[Remark, None]]:
    """In order, and each once, however often its file is opened."""
    kept: dict[Remark, None] = {}
    token = _kept.set(kept)
    try:
        yield kept
    finally:
        _kept.reset(token)


@contextmanager
def logging_remarks() -> Iterator[None]:
    with collecting() as kept:
        try:
            yield
        finally:  # a guess may be what explains an error
            tell(kept)


def tell(remarks: Iterable[Remark]) -> None:
    """A folder of files that were all saved alike gets a few lines."""
    counts: Counter[str] = Counter()
    for path, text in remarks:
        counts[text] += 1
        if counts[text] <= _FILES_NAMED:
            logger.warning(f"{path}: {text}")
    for text, count in counts.items():
        if count > _FILES_NAMED:
            logger.warning(f"{count - _FILES_NAMED:,} more file(s): {text}")


_SPACED = re.compile(r"[+-]?[1-9]\d{0,2}([ '’]\d{3})+([.,]\d+)?")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234
_WITH_MARK = {  # by the decimal mark
    ".": re.compile(r"[+-]?([1-9]\d{0,2}(,\d{3})+(\.\d*)?|\d*\.\d+([eE][+-]?\d+)?)"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+(,\d*)?|\d+,\d+([eE][+-]?\d+)?)"),
}
_OTHER = {".": ",", ",": "."}


class Numeral(str):
    """The text of a cell that a workbook holds as a number, so that its point is a decimal one."""

    __slots__ = ()


def parse_number(value: Any, mark: str | None = None) -> float | None:
    """`mark` is the column's decimal mark. Without one, 1.234 is a fraction and 1,234 is no number."""
    text = _plain(value)
    if _EITHER.fullmatch(text):
        own = mark if mark and _is_typed(value) else "." if "." in text else None
    else:
        own = _mark_of(text)
    try:
        number = float(text.replace(_OTHER[own], "").replace(own, ".") if own else text)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in text else None


def is_numeral(value: Any) -> bool:
    return parse_number(value, ".") is not None


def is_ambiguous(value: Any) -> bool:
    return _is_typed(value) and bool(_EITHER.fullmatch(_plain(value)))


def find_decimal_mark(values: Iterable[Any]) -> str | None:
    """That of a column, if the numbers that can be read in only one way agree on it."""
    texts = {_plain(value) for value in values if _is_typed(value)}
    either = set(filter(_EITHER.fullmatch, texts))
    marks = set(filter(None, map(_mark_of, texts - either)))
    if not marks and any(re.fullmatch(r"[+-]?[1-9]\d\d", text) for text in texts):
        # A format that kept the zero in 12.500 would not have written a bare 750.
        marks = {_OTHER[text[-4]] for text in either if text.endswith("0")}
    return marks.pop() if len(marks) == 1 else None


def _is_typed(value: Any) -> bool:
    return isinstance(value, str) and not isinstance(value, Numeral)


def _mark_of(text: str) -> str | None:
    return next((mark for mark, form in _WITH_MARK.items() if form.fullmatch(text)), None)


def _plain(value: Any) -> str:
    text = " ".join(unicodedata.normalize("NFKC", str(value)).split()).replace("−", "-")
    return re.sub("[ '’]", "", text) if _SPACED.fullmatch(text) else text


_BRACKETED = re.compile(r"\[(.*)\]|\((.*)\)|\{(.*)\}", re.DOTALL)
_ITEM = re.compile(r"""'([^'\\]*)'|"([^"\\]*)"|(-?\d+\.?\d*)""")


def parse_printed_list(text: str, lone_names: bool = False) -> list[str] | None:
    """Return the items of NumPy's `['a' 'b']` or `[3 12]`, of a tuple or a set, or of Spark's `[a, b]`.

    `[a]` and `(1)` may be the names of classes, and count as lists only with `lone_names`.
    """
    if not (match := _BRACKETED.fullmatch(text.strip())):
        return None
    inside = next(group for group in match.groups() if group is not None)
    if not _ITEM.sub("", inside).strip(", \n"):
        items = [first or second or number for first, second, number in _ITEM.findall(inside)]
        is_name = inside.strip().isdigit()
        return items if lone_names or not is_name else None
    if match[1] is not None and (lone_names or "," in inside) and not re.search(r"[\[\]]", inside):
        return [item.strip() for item in inside.split(",")]
    return None
