"""A file's bytes, unpacked if its name says that they are packed."""

import bz2
import gzip
import lzma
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
    unpack, unpacked = _UNPACKERS.get(path.suffix.lower()), 0
    try:
        with path.open("rb") as file, unpack(file) if unpack else file as stream:
            while block := stream.read(size):
                unpacked += len(block)
                if unpack and limits.expands_too_far(file.tell(), unpacked):
                    raise DataError(
                        f"{path}: {limits.expansion_problem()}. If that is right, unpack it first."
                    )
                yield block
    except _READ_ERRORS as error:
        raise _unreadable(path, error) from None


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
