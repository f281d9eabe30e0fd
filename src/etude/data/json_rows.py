"""Rows of JSON: an object a line, or one array of objects. Both are streamed."""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from etude.data import limits
from etude.data.rows import Row, brief
from etude.data.text_files import numbered_lines, open_text
from etude.errors import DataError

_DECODER = json.JSONDecoder(strict=False)
_NOT_SPACE = re.compile(r"\S")
_READ_CHARS = 2**16
_LONGEST_TOKEN = 16  # a fault this near the end of what was read may be only where the reading stopped
_FORM = "JSON Lines has one object on each line"


def json_rows(path: Path, encoding: str | None = None) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        if (array := _Array(file, path)).take("["):
            yield from (_checked(Row(path, at, item, "item")) for at, item in enumerate(array.items(), 1))
            return
    with open_text(path, encoding) as file:
        for number, line in numbered_lines(file, path):
            # Joining files with `cat` leaves their marks at the start of lines.
            if line := line.lstrip("\ufeff").rstrip():
                try:
                    fields = _DECODER.decode(line)
                except (RecursionError, ValueError) as error:
                    raise _invalid(path, number, error) from None
                yield _checked(Row(path, number, fields))


class _Array:
    """Holds one item at a time, and what was read beyond it."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at = "", 0
        self._line, self._column = 1, 0  # where `_text` starts

    def take(self, mark: str) -> bool:
        found = self._next() == mark
        self._at += found
        return found

    def items(self) -> Iterator[Any]:
        for number in () if self.take("]") else count(1):
            yield self._item(number)
            if self.take("]"):
                break
            if not self.take(","):
                raise self._invalid(json.JSONDecodeError("Expecting ',' delimiter", self._text, self._at))
        if self._next():
            raise self._invalid(json.JSONDecodeError("Extra data", self._text, self._at))

    def _item(self, number: int) -> Any:
        self._next()
        while True:
            try:
                item, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if not error.msg.startswith("Unterminated") and error.pos < len(self._text) - _LONGEST_TOKEN:
                    raise self._invalid(error) from None
                if (end := len(self._text)) - self._at <= limits.RECORD:
                    if self._read():
                        continue
                    raise self._invalid(error) from None
            except (RecursionError, ValueError) as error:
                raise _invalid(self._path, self._line + self._text.count("\n", 0, self._at), error) from None
            if end - self._at > limits.RECORD:
                raise DataError(f"{self._path}, item {number}: {limits.record_problem()}.")
            self._at = end
            return item

    def _next(self) -> str:
        """The next character that is not a space, which is not consumed. Empty at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read():
                return ""
        self._at = found.start()
        return found[0]

    def _read(self) -> bool:
        """Doubles what is held, so that parsing a long item again and again stays linear."""
        held = len(self._text) - self._at
        if more := self._file.read(max(_READ_CHARS, min(held, limits.RECORD + 1 - held))):
            last = self._text[: self._at].rpartition("\n")[2]
            ended = self._text.count("\n", 0, self._at)
            self._line, self._column = self._line + ended, len(last) + (0 if ended else self._column)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _invalid(self, error: json.JSONDecodeError) -> DataError:
        error.colno += self._column * (error.lineno == 1)
        return _invalid(self._path, self._line + error.lineno - 1, error)


def _invalid(path: Path, line: int, error: Exception) -> DataError:
    if isinstance(error, json.JSONDecodeError):
        problem = f"not valid JSON ({error.msg}, column {error.colno}). {_FORM}"
    else:
        problem = limits.nesting_problem() if isinstance(error, RecursionError) else "a number is too long"
    return DataError(f"{path}, line {line}: {problem}.")


def _checked(row: Row) -> Row:
    if isinstance(row.fields, dict | list) and limits.is_too_deep(row.fields):
        raise row.error(limits.nesting_problem())
    if not isinstance(row.fields, dict):
        raise row.error(f"not a JSON object, but {brief(row.fields)}. {_FORM}")
    return row
