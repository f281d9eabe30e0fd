"""Opening a file of audio with libsndfile, around the places where that would lose some of it.

Decoding one recording, or reading one file of precomputed features.
"""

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
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.data.audio.features import SAMPLE_RATE, Frames
from etude.errors import DataError, InputError

UNDECODED = (".m4a", ".mp4", ".aac", ".wma", ".webm", ".amr")
BLOCK = 2**16
_UNKNOWN_LENGTH = 2**62


class BadAudioError(DataError):
    """The message says why, without naming the file."""


@contextmanager
def _open_audio(content: Path | bytes, piped: bool = False) -> Iterator[Any]:
    """From a pipe, libsndfile reads to the true end, and not to the one that it has guessed."""
    soundfile = _import_library("soundfile")
    if isinstance(content, Path) and content.suffix.lower() in (*UNDECODED, ".raw"):
        raise BadAudioError("unreadable: convert it to WAV, FLAC, OGG or MP3")
    source: Any = io.BytesIO(content) if isinstance(content, bytes) else content
    if isinstance(content, Path) and os.name == "posix":
        source = os.fsencode(content)  # its name need not be UTF-8
    try:
        with _reader()(_pipe_from(content) if piped else source) as file:
            yield file
    except soundfile.LibsndfileError as error:
        raise BadAudioError(f"unreadable: {error.error_string.rstrip('.')}") from None


def _skip(file: Any, samples: int) -> None:
    if samples and file.can_seek():
        file.seek(samples)
        return
    for start in range(0, samples, BLOCK):
        file.read(min(BLOCK, samples - start), "float32")


def _mp3_states_its_length(content: Path | bytes) -> bool:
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
                raise BadAudioError("unreadable: it is several MP3 files joined, so encode it again as one")
    return True


def _import_library(name: str) -> Any:
    try:
        return import_module(name)
    except (ImportError, OSError) as error:  # the second, if libsndfile is missing
        raise InputError(f"Reading audio needs an extra: pip install 'etude[speech]' ({error}).") from None


@cache
def _reader() -> Any:
    plain = _import_library("soundfile").SoundFile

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


_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph")
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.05, 24 * 3600
_RATES = range(1000, 768_001)
_PRECOMPUTED_RATE = 100
_LOUDEST = 1e9  # a float file may be scaled like integers; the powers of much more overflow


class AudioFile(NamedTuple):
    name: str  # for messages
    content: Path | bytes

    @property
    def precomputed(self) -> bool:
        return isinstance(self.content, Path) and is_precomputed(self.content)


class AudioInfo(NamedTuple):
    samples: int  # or precomputed frames
    rate: int
    bands: int = 0  # of precomputed features
    piped: bool = False  # whether it has to be, to be read whole
    skipped: int = 0  # the samples before a segment

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    @property
    def resampled(self) -> int:
        return -(-self.samples * SAMPLE_RATE // self.rate)


def is_recording(path: Path) -> bool:
    return path.suffix.lower() in (*_SUFFIXES, *UNDECODED)


def is_precomputed(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def is_audio_input(path: Path) -> bool:
    return is_recording(path) or is_precomputed(path)


def measure_audio(sound: AudioFile) -> AudioInfo:
    """Reads all of it: a header's length may be a guess, and damage may come anywhere."""
    if not (len(sound.content) if isinstance(sound.content, bytes) else sound.content.stat().st_size):
        raise BadAudioError("empty")
    if sound.precomputed:
        frames = _precomputed(sound)
        for start in range(0, len(frames), BLOCK):
            _check_values(frames[start : start + BLOCK])
        extent = AudioInfo(len(frames), _PRECOMPUTED_RATE, frames.shape[1])
    else:
        extent = _decoded_extent(sound.content)
    check_length(extent)
    return extent


def check_length(extent: AudioInfo) -> None:
    if extent.seconds < _SHORTEST_SECONDS:
        raise BadAudioError(
            f"too short: under {1000 * _SHORTEST_SECONDS:.0f} ms" if extent.samples else "empty"
        )
    if extent.seconds > _LONGEST_SECONDS:
        raise BadAudioError(f"too long: over {_LONGEST_SECONDS // 3600} hours")


def read_wave(sound: AudioFile, extent: AudioInfo, seconds: range) -> NDArray[np.float32]:
    """Mono, at 16 kHz. It stops early at the recording's end."""
    first, last = (min(extent.samples, second * extent.rate) for second in (seconds.start, seconds.stop))
    with _open_audio(sound.content, extent.piped) as file:
        _skip(file, extent.skipped + first)
        channels = file.read(last - first, "float32", always_2d=True)
    if len(channels) < last - first:
        raise BadAudioError("shorter than it was")
    wave: Any = sum(channels.T) / np.float32(channels.shape[1])
    if extent.rate == SAMPLE_RATE:
        return wave
    wave, length = (
        _import_library("soxr").resample(wave, extent.rate, SAMPLE_RATE),
        AudioInfo(len(wave), extent.rate).resampled,
    )
    return np.pad(wave[:length], (0, max(0, length - len(wave))))


def read_precomputed(sound: AudioFile, extent: AudioInfo, seconds: range) -> Frames:
    frames = _precomputed(sound)[extent.skipped : extent.skipped + extent.samples]
    frames = frames[seconds.start * _PRECOMPUTED_RATE : seconds.stop * _PRECOMPUTED_RATE]
    return np.array(frames, np.float32, order="C")


def _decoded_extent(content: Path | bytes) -> AudioInfo:
    with _open_audio(content) as file:
        rate, stated = file.samplerate, file.frames
        if rate not in _RATES:
            raise BadAudioError(f"unreadable: its sample rate is {rate:,} Hz")
        if file.format != "MP3" or _mp3_states_its_length(content):
            return AudioInfo(_samples_in(file), rate)
    with _open_audio(content, piped=True) as file:
        return AudioInfo(samples := _samples_in(file), rate, piped=samples > stated)


def _samples_in(file: Any) -> int:
    samples = 0
    while samples <= _LONGEST_SECONDS * file.samplerate and len(block := file.read(BLOCK, "float32")):
        _check_values(block)
        samples += len(block)
    return samples


def _precomputed(sound: AudioFile) -> Any:
    assert isinstance(sound.content, Path)
    try:
        frames = np.lib.format.open_memmap(sound.content, mode="r")  # which unpickles nothing
    except (OSError, ValueError, EOFError) as error:
        raise BadAudioError(f"unreadable: {error}") from None
    if frames.ndim != 2 or not frames.shape[1] or frames.dtype.kind not in "fiu":
        raise BadAudioError(
            f"unreadable: it holds {frames.dtype}{list(frames.shape)}, not numbers as [frames, bands]"
        )
    return frames


def _check_values(values: NDArray[Any]) -> None:
    if not -_LOUDEST < float(values.min()) <= float(values.max()) < _LOUDEST:
        raise BadAudioError("unreadable: it has values that are not finite, or are far too large")
