"""Opening a user's text file, in the encoding that its byte-order mark or its user names, or else UTF-8."""

import codecs
import io
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from etude.data import limits
from etude.data.compression import BLOCK_BYTES, blocks_of
from etude.data.row_copies import is_copy
from etude.errors import DataError

_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_HEAD_BYTES = 4096
_REMEDY = "Save it as UTF-8, or name its encoding with data.encoding (--encoding outside training)"


def is_binary(path: Path, encoding: str | None = None) -> bool:
    """Whether a file starts with characters among which is a zero, which no text has."""
    head = _head(path)
    return "\0" in head.decode(_codec(path, head, encoding), errors="replace")


@contextmanager
def open_text(path: Path, encoding: str | None = None, own_line_ends: bool = False) -> Iterator[TextIO]:
    """Decompressed and decoded, with no byte-order mark, and by default `\\n` for every kind of line end.

    `encoding` is the user's `data.encoding`. A byte-order mark overrides it.
    """
    head = _head(path)
    codec = _codec(path, head, encoding)
    before, zero, _ = head.decode(codec, errors="replace").partition("\0")
    if zero:
        line = before.count("\n") + 1
        raise DataError(
            f"{path} is not a text file: line {line} has a zero byte. {_REMEDY}, such as utf-16-le, "
            "if it is meant to be one."
        )
    try:
        with _decoded(blocks_of(path), codec, newline="" if own_line_ends else None) as text:
            yield text
    except UnicodeDecodeError:
        raise _undecodable(path, head, codec) from None


def numbered_lines(file: TextIO, path: Path, start: int = 1) -> Iterator[tuple[int, str]]:
    """For a reader that holds each line whole."""
    last_filled = start - 1
    for number in count(start):
        if not (line := file.readline(limits.RECORD + 1)):
            return
        if len(line) > limits.RECORD:
            raise DataError(f"{path}, line {number}: {limits.record_problem()}.")
        if not line.isspace():
            last_filled = number
        elif number - last_filled > limits.BLANK_LINES:
            raise DataError(
                f"{path}, line {last_filled + 1}: more than the limit of {limits.BLANK_LINES:,} blank lines "
                "in a row. Remove them."
            )
        yield number, line


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Generator[bytes, None, None]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    def close(self) -> None:
        self._blocks.close()
        super().close()


def _decoded(blocks: Generator[bytes, None, None], codec: str, **options: Any) -> TextIO:
    return io.TextIOWrapper(io.BufferedReader(_Blocks(blocks), BLOCK_BYTES), encoding=codec, **options)


def _head(path: Path) -> bytes:
    with closing(blocks_of(path, _HEAD_BYTES)) as blocks:
        return next(blocks, b"")


def _marked_codec(head: bytes) -> str | None:
    return next((codec for mark, codec in _MARKS if head.startswith(mark)), None)


def _codec(path: Path, head: bytes, encoding: str | None) -> str:
    if is_copy(path):  # of rows from Python, which Etude wrote itself
        return "utf-8"
    if encoding in ("utf-16", "utf-32"):  # Python reads these only with a mark; Windows writes little-endian
        encoding = f"{encoding}-le"
    return _marked_codec(head) or encoding or "utf-8"


def _undecodable(path: Path, head: bytes, codec: str) -> DataError:
    problem = f"{path}, line {_first_bad_line(path, codec)}: not valid {codec.upper().removesuffix('-SIG')}"
    if _marked_codec(head):
        return DataError(f"{problem}, which its byte-order mark says it is. Save the file again as UTF-8.")
    if codec == "utf-8":
        return DataError(f"{problem}. {_REMEDY}. Excel saves Western European text as cp1252.")
    return DataError(f"{problem}. {_REMEDY}, which holds for every file that has no byte-order mark.")


def _first_bad_line(path: Path, codec: str) -> int:
    stand_in = "\udcff"  # no valid file decodes to a lone surrogate
    codecs.register_error("etude-mark", lambda error: (stand_in, getattr(error, "end", 0)))
    line = 1
    with _decoded(blocks_of(path), codec, errors="etude-mark") as text:
        while block := text.read(2**16):
            before, found, _ = block.partition(stand_in)
            line += before.count("\n")
            if found:
                break
    return line
