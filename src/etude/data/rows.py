"""A row of a user's table, which knows its place for error messages."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from etude.data import limits
from etude.errors import DataError
from etude.privacy import quoted

RECORDING = "recording"  # the unit of a row that is a whole file


class Unreadable(str):
    """A workbook's cell that has no value. It is a fault only in a column that is read."""

    problem: str

    @classmethod
    def of(cls, text: str, problem: str) -> "Unreadable":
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

    def named(self, *columns: str) -> str:
        """For a message: these columns, or all."""
        names = listed(columns or self.fields)
        return names if self.headed else quoted(names)

    def has(self, column: str) -> bool:
        return column in self.fields or spelled_in(self.fields, column) is not None

    def value(self, column: str, key: str | None = None) -> Any:
        """`key` is the setting that chose the column."""
        name = column if column in self.fields else spelled_in(self.fields, column)
        if name is None:
            raise self.error(f"no field {column!r}; it has {self.named()}" + (f". Set {key}" if key else ""))
        if isinstance(value := self.fields[name], Unreadable):
            raise self.error(f"{self.named(name)} holds {value.problem}")
        return value

    def text(self, column: str, key: str | None = None) -> str:
        """A null counts as no text."""
        return self.as_text(self.value(column, key), column)

    def as_text(self, value: Any, column: str) -> str:
        if not isinstance(value, str | None):
            raise self.error(f"{self.named(column)} should be a string, not {brief(value)}")
        if value and not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise self.error(f"{self.named(column)} holds half of a surrogate pair") from None
        return (value or "").replace("\r\n", "\n")

    def items(self, column: str, key: str | None = None) -> list[Any]:
        items = as_list(value := self.value(column, key))
        if items is None:
            if isinstance(value, str) and len(value) > limits.PYTHON_LIST:
                raise self.error(
                    f"{self.named(column)} should be a list, and above {limits.PYTHON_LIST:,} characters "
                    "it must be spelled as JSON"
                )
            raise self.error(f"{self.named(column)} should be a list, not {brief(value)}")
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
def plain_name(name: str) -> str:
    """`Sentence 1`, `sentence_1` and `sentence1` are one column."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def spelled_in(names: Iterable[str], wanted: str) -> str | None:
    names = list(names)
    return (
        wanted if wanted in names else next((n for n in names if plain_name(n) == plain_name(wanted)), None)
    )


def listed(names: Iterable[str] | Mapping[str, Any], most: int = 12) -> str:
    names = list(names)
    return ", ".join(repr(name[:40]) for name in names[:most]) + ", ..." * (len(names) > most) or "none"


def brief(value: Any) -> str:
    """A piece of the data, for a message."""
    return quoted(json.dumps(value, ensure_ascii=False, default=str)[:40])
