"""Opening a file of audio with libsndfile, around the places where that would lose some of it."""

import io
import os
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

from etude.errors import DataError, InputError

UNDECODED = (".m4a", ".mp4", ".aac", ".wma", ".webm", ".amr")
BLOCK = 2**16
_UNKNOWN_LENGTH = 2**62


class Unusable(DataError):
    """The message says why, without naming the file."""


@contextmanager
def opened(content: Path | bytes, piped: bool = False) -> Iterator[Any]:
    """From a pipe, libsndfile reads to the true end, and not to the one that it has guessed."""
    soundfile = library("soundfile")
    if isinstance(content, Path) and content.suffix.lower() in (*UNDECODED, ".raw"):
        raise Unusable("unreadable: convert it to WAV, FLAC, OGG or MP3")
    source: Any = io.BytesIO(content) if isinstance(content, bytes) else content
    if isinstance(content, Path) and os.name == "posix":
        source = os.fsencode(content)  # its name need not be UTF-8
    try:
        with _reader()(_pipe_from(content) if piped else source) as file:
            yield file
    except soundfile.LibsndfileError as error:
        raise Unusable(f"unreadable: {error.error_string.rstrip('.')}") from None


def skip(file: Any, samples: int) -> None:
    if samples and file.can_seek():
        file.seek(samples)
        return
    for start in range(0, samples, BLOCK):
        file.read(min(BLOCK, samples - start), "float32")


def mp3_states_its_length(content: Path | bytes) -> bool:
    """In a Xing header, after any ID3 tag. If another file follows that length, none would read it."""
    with _bytes_of(content) as file:
        tag = file.read(10)
        start = 10 + sum(byte << 7 * at for at, byte in enumerate(tag[:5:-1])) if tag[:3] == b"ID3" else 0
        file.seek(start)
        if not (header := re.search(rb"(?s)(?:Xing|Info)\0\0\0(.).{4}(.{4})", file.read(64))):
            return False
        if header[1][0] & 3 == 3:  # it has the count of bytes, after that of frames
            file.seek(start + int.from_bytes(header[2]))
            if re.match(rb"(?s)(TAG.{125})?(ID3|\xff[\xe0-\xff]).{2000}", file.read(4096)):
                raise Unusable("unreadable: it is several MP3 files joined, so encode it again as one")
    return True


def library(name: str) -> Any:
    try:
        return import_module(name)
    except (ImportError, OSError) as error:  # the second, if libsndfile is missing
        raise InputError(f"Reading audio needs an extra: pip install 'etude[speech]' ({error}).") from None


@cache
def _reader() -> Any:
    plain = library("soundfile").SoundFile

    class Reader(plain):  # type: ignore[misc, valid-type]
        def seekable(self) -> bool:
            """Or it would seek after each read, which upsets MP3 and fails in FLAC of unknown length."""
            return False

        def can_seek(self) -> bool:
            return plain.seekable(self) and self.frames < _UNKNOWN_LENGTH

    return Reader


def _bytes_of(content: Path | bytes) -> BinaryIO:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def _pipe_from(content: Path | bytes) -> int:
    """Whoever takes the descriptor closes it, which also ends the feeding."""
    source, (reading, writing) = _bytes_of(content), os.pipe()

    def feed() -> None:
        # Once nobody reads, writing fails: as a broken pipe, or on Windows as an invalid argument.
        with suppress(OSError), source, os.fdopen(writing, "wb") as pipe:
            shutil.copyfileobj(source, pipe)

    threading.Thread(target=feed, daemon=True).start()
    return reading
