"""Opening a user's text file, however it was saved."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from etude.errors import DataError

_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SNIFFED_BYTES = 4096
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)


def content_suffix(path: Path) -> str:
    """The suffix that says what a file holds: `.jsonl` for `rows.JSONL.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path).suffix.lower()


def is_json_lines(path: Path) -> bool:
    return content_suffix(path) in (".jsonl", ".ndjson", ".json")


def is_binary(path: Path) -> bool:
    return _encoding(path) is None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Decompressed and decoded, with no byte-order mark, and `\\n` for every kind of line end."""
    encoding = _encoding(path)
    if encoding is None:
        raise DataError(f"{path} is not a text file. If it is meant to be, save it as UTF-8.")
    try:
        with io.TextIOWrapper(_open_bytes(path), encoding=encoding) as text:
            yield text
    except UnicodeDecodeError:
        name = encoding.removesuffix("-sig").upper()
        line = _first_bad_line(path, encoding)
        raise DataError(f"{path}, line {line}: not valid {name}. Save the file as UTF-8.") from None
    except _READ_ERRORS as error:
        raise _unreadable(path, error) from None


class Row:
    """One object of a JSON Lines file, which knows its place for error messages."""

    def __init__(self, path: Path, line: int, fields: dict[str, Any]) -> None:
        self.path, self.line, self.fields = path, line, fields

    def value(self, column: str, key: str | None = None) -> Any:
        """The value in `column`. `key` is the setting that chose the column."""
        if column not in self.fields:
            found = ", ".join(map(repr, list(self.fields)[:10])) or "none"
            raise self.error(f"no field {column!r}; it has {found}" + (f". Set {key}" if key else ""))
        return self.fields[column]

    def text(self, column: str, key: str | None = None) -> str:
        """A null counts as no text."""
        text = self.value(column, key)
        if not isinstance(text, str | None):
            raise self.error(f"{column!r} should be a string, not {json.dumps(text)[:40]}")
        if text and not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError:
                raise self.error(f"{column!r} holds half of a surrogate pair") from None
        return (text or "").replace("\r\n", "\n")

    def error(self, problem: str) -> DataError:
        return DataError(f"{self.path}, line {self.line}: {problem}.")


def read_rows(path: Path) -> Iterator[Row]:
    with open_text(path) as file:
        for number, line in enumerate(file, start=1):
            if line.isspace():
                continue
            try:
                # Joining files with `cat` leaves their marks at the start of lines.
                fields = json.loads(line.lstrip("\ufeff"), strict=False)
                problem = None if isinstance(fields, dict) else "not a JSON object"
            except json.JSONDecodeError as error:
                problem = f"not valid JSON ({error.msg}, column {error.pos + 1})"
            except (RecursionError, ValueError):
                problem = "a value is nested too deeply or a number is too long"
            if problem:
                raise DataError(f"{path}, line {number}: {problem}. JSON Lines has one object on each line.")
            yield Row(path, number, fields)


def _open_bytes(path: Path) -> Any:
    return _DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb")


def _encoding(path: Path) -> str | None:
    try:
        with _open_bytes(path) as file:
            head = file.read(_SNIFFED_BYTES)
    except _READ_ERRORS as error:
        raise _unreadable(path, error) from None
    marked = next((encoding for mark, encoding in _MARKS if head.startswith(mark)), None)
    return marked or (None if b"\0" in head else "utf-8-sig")


def _first_bad_line(path: Path, encoding: str) -> int:
    stand_in = "\udcff"  # no valid file decodes to a lone surrogate
    codecs.register_error("etude-mark", lambda error: (stand_in, getattr(error, "end", 0)))
    line = 1
    with io.TextIOWrapper(_open_bytes(path), encoding=encoding, errors="etude-mark") as text:
        while block := text.read(2**16):
            before, found, _ = block.partition(stand_in)
            line += before.count("\n")
            if found:
                break
    return line


def _unreadable(path: Path, error: Exception) -> DataError:
    return DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.")
