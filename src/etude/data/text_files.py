"""Opening a user's text file, however it was saved."""

import bz2
import codecs
import gzip
import io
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


def is_binary(path: Path) -> bool:
    return _encoding(path) is None


@contextmanager
def open_text(path: Path, own_line_ends: bool = False) -> Iterator[TextIO]:
    """Decompressed and decoded, with no byte-order mark, and by default `\\n` for every kind of line end."""
    encoding = _encoding(path)
    if encoding is None:
        raise DataError(f"{path} is not a text file. If it is meant to be, save it as UTF-8.")
    try:
        with io.TextIOWrapper(
            _open_bytes(path), encoding=encoding, newline="" if own_line_ends else None
        ) as text:
            yield text
    except UnicodeDecodeError:
        name = encoding.removesuffix("-sig").upper()
        line = _first_bad_line(path, encoding)
        raise DataError(f"{path}, line {line}: not valid {name}. Save the file as UTF-8.") from None
    except _READ_ERRORS as error:
        raise _unreadable(path, error) from None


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
