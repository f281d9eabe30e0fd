"""A file's bytes, unpacked if its name says that they are packed."""

import bz2
import gzip
import lzma
import math
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from etude.data import limits
from etude.errors import DataError

BLOCK_BYTES = 2**18
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def content_suffix(path: Path) -> str:
    """The suffix that says what a file holds: `.jsonl` for `rows.JSONL.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _UNPACKERS else path).suffix.lower()


def blocks_of(path: Path, size: int = BLOCK_BYTES) -> Generator[bytes, None, None]:
    """The file's content, unpacked.

    Parsing is far slower than unpacking. So at the first sign that a file may expand beyond the limits, all
    of it is unpacked once and thrown away, and a refusal comes in seconds.
    """
    unpacked, checked = 0, False
    for block, packed in _blocks_and_positions(path, size):
        unpacked += len(block)
        if not checked and unpacked > limits.LARGE_STREAM_EXPANSION * packed:
            _check_expansion(path)
            checked = True
        yield block


def _blocks_and_positions(path: Path, size: int) -> Iterator[tuple[bytes, float]]:
    """Each block, with how many packed bytes have been read so far: infinity, if the file is not packed."""
    unpack = _UNPACKERS.get(path.suffix.lower())
    try:
        if path.is_fifo() or path.is_char_device():
            raise DataError(
                f"{path} is a pipe or a device, but data is read twice or more. Save it to a file."
            )
        with path.open("rb") as file, unpack(file) if unpack else file as stream:
            while block := stream.read(size):
                yield block, file.tell() if unpack else math.inf
    except _READ_ERRORS as error:
        raise _unreadable(path, error) from None


def _check_expansion(path: Path) -> None:
    unpacked = 0
    for block, packed in _blocks_and_positions(path, BLOCK_BYTES):
        unpacked += len(block)
        large = unpacked > limits.LARGE_STREAM_BYTES
        limit = limits.LARGE_STREAM_EXPANSION if large else limits.EXPANSION
        if unpacked > max(limits.ANY_EXPANSION_BYTES, limit * packed):
            raise DataError(f"{path}: {limits.expansion_problem(limit)}. If that is right, unpack it first.")


@contextmanager
def open_seekable(path: Path, magic: bytes) -> Iterator[IO[bytes]]:
    """A file that starts with `magic` is not packed: `rows.parquet.gz` often names the codec inside."""
    try:
        with path.open("rb") as file:
            if path.suffix.lower() not in _UNPACKERS or file.peek(len(magic)).startswith(magic):
                yield file
                return
        with tempfile.TemporaryFile() as copy:
            copy.writelines(blocks_of(path))
            copy.seek(0)
            yield copy
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> DataError:
    return DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.")
