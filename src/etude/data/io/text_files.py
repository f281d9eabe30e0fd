"""Opening a user's file: decompressed if its suffix says so, and decoded, within the limits on memory.

The encoding is the one that a byte-order mark names, or else the one that the user names, or else UTF-8.
"""

import bz2
import codecs
import gzip
import io
import lzma
import math
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import IO, Any, TextIO

from etude.data.io import limits
from etude.data.io.cache import is_python_copy
from etude.errors import DataError

ByteRange = tuple[int, int]  # a start and a stop

_BLOCK_BYTES = 2**18
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)

_BOMS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_HEAD_BYTES = 4096
_REMEDY = "Save it as UTF-8, or name its encoding with data.encoding (--encoding outside training)"


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


@contextmanager
def open_text(
    path: Path, encoding: str | None = None, keep_line_ends: bool = False, within: ByteRange | None = None
) -> Iterator[TextIO]:
    """Open a text file. Every kind of line end reads as `\\n`, unless `keep_line_ends` is set.

    `encoding` is the user's `data.encoding`. A byte-order mark overrides it, and is not part of the text.
    Only the bytes `within` a range are read, if one is given, for which `can_seek` must hold.
    """
    head = _read_head(path)
    codec = _choose_codec(path, head, encoding)
    before, zero, _ = head.decode(codec, errors="replace").partition("\0")
    if zero:
        line = before.count("\n") + 1
        raise DataError(
            f"{path} is not a text file: line {line} has a zero byte. {_REMEDY}, such as utf-16-le, "
            "if it is meant to be one."
        )
    blocks = read_byte_range(path, within) if within else _read_blocks(path)
    own_codec = "utf-8" if within and within[0] else codec  # a byte-order mark is one only at the start
    try:
        with _decode_blocks(blocks, own_codec, newline="" if keep_line_ends else None) as text:
            yield text
    except UnicodeDecodeError:
        raise _undecodable_error(path, head, codec) from None


def can_seek(path: Path, encoding: str | None = None) -> bool:
    """Return whether a text file can be read from the middle, as UTF-8 that is not compressed can."""
    if path.suffix.lower() in _DECOMPRESSORS:
        return False
    return codecs.lookup(_choose_codec(path, _read_head(path), encoding)).name in ("utf-8", "utf-8-sig")


def read_byte_range(path: Path, within: ByteRange) -> Generator[bytes, None, None]:
    """Yield a range of a file's bytes, in blocks."""
    start, stop = within
    try:
        with path.open("rb") as file:
            file.seek(start)
            while block := file.read(min(_BLOCK_BYTES, stop - file.tell())):
                yield block
    except OSError as error:
        raise _unreadable_error(path, error) from None


def numbered_lines(file: TextIO, path: Path, start: int = 1) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, refusing one that is too long to hold, or endless blank ones."""
    last_filled = start - 1
    for number in count(start):
        line = file.readline(limits.RECORD + 1)
        if not line:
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


@contextmanager
def open_seekable(path: Path, magic: bytes) -> Iterator[IO[bytes]]:
    """Open a binary file, decompressing it into a temporary one if need be.

    One that starts with `magic` is not compressed: `rows.parquet.gz` often names the codec inside it.
    """
    try:
        with path.open("rb") as file:
            if path.suffix.lower() not in _DECOMPRESSORS or file.peek(len(magic)).startswith(magic):
                yield file
                return
        with tempfile.TemporaryFile() as copy:
            copy.writelines(_read_blocks(path))
            copy.seek(0)
            yield copy
    except OSError as error:
        raise _unreadable_error(path, error) from None


def content_suffix(path: Path) -> str:
    """Return the suffix that says what a file holds: `.jsonl` for `rows.JSONL.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path).suffix.lower()


def is_binary(path: Path, encoding: str | None = None) -> bool:
    """Return whether the start of a file decodes to a zero character, which no text has."""
    head = _read_head(path)
    return "\0" in head.decode(_choose_codec(path, head, encoding), errors="replace")


def _read_blocks(path: Path, size: int = _BLOCK_BYTES) -> Generator[bytes, None, None]:
    """Yield the file's content, decompressed.

    Parsing is far slower than decompressing. So at the first sign that a file may expand beyond the limits,
    all of it is decompressed once and thrown away, and a refusal comes in seconds.
    """
    unpacked, checked = 0, False
    for block, packed in _blocks_and_positions(path, size):
        unpacked += len(block)
        if not checked and unpacked > limits.LARGE_STREAM_EXPANSION * packed:
            _check_expansion(path)
            checked = True
        yield block


def _blocks_and_positions(path: Path, size: int) -> Iterator[tuple[bytes, float]]:
    """Yield each block with the compressed bytes read so far: infinity, if the file is not compressed."""
    unpack = _DECOMPRESSORS.get(path.suffix.lower())
    try:
        if path.is_fifo() or path.is_char_device():
            raise DataError(
                f"{path} is a pipe or a device, but data is read twice or more. Save it to a file."
            )
        with path.open("rb") as file, unpack(file) if unpack else file as stream:
            while block := stream.read(size):
                yield block, file.tell() if unpack else math.inf
    except _READ_ERRORS as error:
        raise _unreadable_error(path, error) from None


def _check_expansion(path: Path) -> None:
    unpacked = 0
    for block, packed in _blocks_and_positions(path, _BLOCK_BYTES):
        unpacked += len(block)
        large = unpacked > limits.LARGE_STREAM_BYTES
        limit = limits.LARGE_STREAM_EXPANSION if large else limits.EXPANSION
        if limits.expands_too_far(packed, unpacked, limit):
            raise DataError(f"{path}: {limits.expansion_problem(limit)}. If that is right, unpack it first.")


def _unreadable_error(path: Path, error: Exception) -> DataError:
    return DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.")


class _BlockStream(io.RawIOBase):
    """A readable stream over a generator of blocks."""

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


def _decode_blocks(blocks: Generator[bytes, None, None], codec: str, **options: Any) -> TextIO:
    return io.TextIOWrapper(io.BufferedReader(_BlockStream(blocks), _BLOCK_BYTES), encoding=codec, **options)


def _read_head(path: Path) -> bytes:
    with closing(_read_blocks(path, _HEAD_BYTES)) as blocks:
        return next(blocks, b"")


def _codec_from_bom(head: bytes) -> str | None:
    return next((codec for mark, codec in _BOMS if head.startswith(mark)), None)


def _choose_codec(path: Path, head: bytes, encoding: str | None) -> str:
    if is_python_copy(path):  # of rows from Python, which Etude wrote itself
        return "utf-8"
    if encoding in ("utf-16", "utf-32"):  # Python reads these only with a mark; Windows writes little-endian
        encoding = f"{encoding}-le"
    return _codec_from_bom(head) or encoding or "utf-8"


def _undecodable_error(path: Path, head: bytes, codec: str) -> DataError:
    problem = f"{path}, line {_first_bad_line(path, codec)}: not valid {codec.upper().removesuffix('-SIG')}"
    if _codec_from_bom(head):
        return DataError(f"{problem}, which its byte-order mark says it is. Save the file again as UTF-8.")
    if codec == "utf-8":
        return DataError(f"{problem}. {_REMEDY}. Excel saves Western European text as cp1252.")
    return DataError(f"{problem}. {_REMEDY}, which holds for every file that has no byte-order mark.")


def _first_bad_line(path: Path, codec: str) -> int:
    stand_in = "\udcff"  # no valid file decodes to a lone surrogate
    codecs.register_error("etude-mark", lambda error: (stand_in, getattr(error, "end", 0)))
    line = 1
    with _decode_blocks(_read_blocks(path), codec, errors="etude-mark") as text:
        while block := text.read(2**16):
            before, found, _ = block.partition(stand_in)
            line += before.count("\n")
            if found:
                break
    return line
