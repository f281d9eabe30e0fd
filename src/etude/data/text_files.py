"""Opening a user's text file, however it was saved."""

import codecs
import io
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from etude.data import limits
from etude.data.code_pages import is_windows_1252, wide_encoding
from etude.data.compression import BLOCK_BYTES, blocks_of
from etude.data.remarks import remark
from etude.errors import DataError

_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UTF8 = "utf-8-sig"
_SNIFFED_BYTES = 4096


def is_binary(path: Path) -> bool:
    return _encoding(_head(path)) is None


@contextmanager
def open_text(path: Path, own_line_ends: bool = False) -> Iterator[TextIO]:
    """Decompressed and decoded, with no byte-order mark, and by default `\\n` for every kind of line end."""
    encoding = _encoding(head := _head(path))
    if encoding is None:
        line = head.partition(b"\0")[0].count(b"\n") + 1
        raise DataError(
            f"{path} is not a text file: line {line} has a zero byte. If it is meant to be, save it as UTF-8."
        )
    blocks = _as_utf8(path) if encoding == _UTF8 else blocks_of(path)
    try:
        with _decoded(blocks, encoding, newline="" if own_line_ends else None) as text:
            yield text
    except UnicodeDecodeError:
        name = "UTF-8, and the file is not plainly Windows-1252" if encoding == _UTF8 else encoding.upper()
        line = _first_bad_line(path, encoding)
        raise DataError(f"{path}, line {line}: not valid {name}. Save the file as UTF-8.") from None


def numbered_lines(file: TextIO, path: Path, start: int = 1) -> Iterator[tuple[int, str]]:
    """For a reader that holds each line whole."""
    for number in count(start):
        if not (line := file.readline(limits.RECORD + 1)):
            return
        if len(line) > limits.RECORD:
            raise DataError(f"{path}, line {number}: {limits.record_problem()}.")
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


def _decoded(blocks: Generator[bytes, None, None], encoding: str, **options: Any) -> TextIO:
    return io.TextIOWrapper(io.BufferedReader(_Blocks(blocks), BLOCK_BYTES), encoding=encoding, **options)


def _head(path: Path) -> bytes:
    with closing(blocks_of(path, _SNIFFED_BYTES)) as blocks:
        return next(blocks, b"")


def _encoding(head: bytes) -> str | None:
    marked = next((encoding for mark, encoding in _MARKS if head.startswith(mark)), None)
    return marked or (wide_encoding(head) if b"\0" in head else _UTF8)


def _as_utf8(path: Path) -> Generator[bytes, None, None]:
    """ASCII is the same in both encodings, so the choice waits for the first byte that is not.

    A file that is UTF-8 there must be so to its end. Only one that is not costs a pass of its own.
    """
    with closing(blocks_of(path)) as blocks:
        while (block := next(blocks, b"")) and block.isascii():
            yield block
        block += (ahead := next(blocks, b""))
        try:
            codecs.getincrementaldecoder("utf-8")().decode(block, final=len(ahead) < BLOCK_BYTES)
            western = False
        except UnicodeDecodeError:
            western = _is_western(path)
        if western:
            remark(path, "not UTF-8, so read as Windows-1252")
        while block:
            yield block.decode("cp1252").encode() if western else block
            block = next(blocks, b"")


def _is_western(path: Path) -> bool:
    status = path.stat()
    if status.st_size < BLOCK_BYTES:
        return is_windows_1252(blocks_of(path))
    return _remembered_verdict(path.absolute(), (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(2**12)
def _remembered_verdict(path: Path, stamp: tuple[int, ...]) -> bool:
    return is_windows_1252(blocks_of(path))


def _first_bad_line(path: Path, encoding: str) -> int:
    stand_in = "\udcff"  # no valid file decodes to a lone surrogate
    codecs.register_error("etude-mark", lambda error: (stand_in, getattr(error, "end", 0)))
    line = 1
    with _decoded(blocks_of(path), encoding, errors="etude-mark") as text:
        while block := text.read(2**16):
            before, found, _ = block.partition(stand_in)
            line += before.count("\n")
            if found:
                break
    return line
