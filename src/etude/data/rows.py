"""A row of a user's table, which knows its place for error messages."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from etude.errors import DataError


@dataclass(frozen=True, slots=True)
class Row:
    path: Path
    number: int
    fields: dict[str, Any]
    unit: str = "line"  # what `number` counts

    @property
    def place(self) -> str:
        return str(self.path) if self.unit == "recording" else f"{self.path}, {self.unit} {self.number}"

    def has(self, column: str) -> bool:
        return column in self.fields or spelled_in(self.fields, column) is not None

    def value(self, column: str, key: str | None = None) -> Any:
        """`key` is the setting that chose the column."""
        name = column if column in self.fields else spelled_in(self.fields, column)
        if name is None:
            raise self.error(
                f"no field {column!r}; it has {listed(self.fields)}" + (f". Set {key}" if key else "")
            )
        return self.fields[name]

    def text(self, column: str, key: str | None = None) -> str:
        """A null counts as no text."""
        return self.as_text(self.value(column, key), column)

    def as_text(self, value: Any, column: str) -> str:
        if not isinstance(value, str | None):
            raise self.error(f"{column!r} should be a string, not {brief(value)}")
        if value and not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise self.error(f"{column!r} holds half of a surrogate pair") from None
        return (value or "").replace("\r\n", "\n")

    def items(self, column: str, key: str | None = None) -> list[Any]:
        items = as_list(value := self.value(column, key))
        if items is None:
            raise self.error(f"{column!r} should be a list, not {brief(value)}")
        return items

    def error(self, problem: str) -> DataError:
        return DataError(f"{self.place}: {problem}.")


def as_list(value: Any) -> list[Any] | None:
    """A list, or a cell that spells one as JSON or Python does."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        for parse in (json.loads, _python_list):
            try:
                return list(parse(value.strip()))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value if isinstance(value, list) else None


def _python_list(text: str) -> Any:
    if re.search(r"""(?<=[^\[(,:\s\\])['"]\s+['"]""", text):  # NumPy's, whose items Python would join
        raise ValueError
    return ast.literal_eval(text)


def is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


@cache
def plain_name(name: str) -> str:
    """`Sentence 1`, `sentence_1` and `sentence1` are one column."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def spelled_in(names: Iterable[str], wanted: str) -> str | None:
    names = list(names)
    return (
        wanted if wanted in names else next((n for n in names if plain_name(n) == plain_name(wanted)), None)
    )


def listed(names: Iterable[str] | Mapping[str, Any], most: int = 12) -> str:
    names = list(names)
    return ", ".join(repr(name[:40]) for name in names[:most]) + ", ..." * (len(names) > most) or "none"


def brief(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)[:40]
