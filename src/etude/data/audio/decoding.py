"""Decoding a recording with libsndfile, or reading a file of precomputed features.

libsndfile can lose the end of an MP3 or of a stream of unknown length, so each file is first measured by
reading all of it, and later reads go the way that proved complete.
"""

import io
import math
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

_UNDECODED = (".m4a", ".mp4", ".aac", ".wma", ".webm", ".amr")
_BLOCK = 2**16
_UNKNOWN_LENGTH = 2**62

_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph")
_MIN_SECONDS, _MAX_SECONDS = 0.05, 24 * 3600
_RATES = range(1000, 768_001)
_PRECOMPUTED_RATE = 100
_MAX_VALUE = 1e9  # a float file may be scaled like integers; the powers of much more overflow


class BadAudioError(DataError):
    """A recording cannot be used. The message says why, without naming the file."""


class AudioFile(NamedTuple):
    """A recording or a file of precomputed features, on disk or in memory."""

    name: str  # for messages
    content: Path | bytes

    @property
    def precomputed(self) -> bool:
        """Whether it is a file of features, which needs no decoding."""
        return isinstance(self.content, Path) and is_precomputed(self.content)


class AudioInfo(NamedTuple):
    """The length and format of a recording, or of a segment of one."""

    samples: int  # or precomputed frames
    rate: int  # samples a second
    bands: int = 0  # of precomputed features
    piped: bool = False  # whether it must come through a pipe to be read whole
    skipped: int = 0  # the samples before a segment

    @property
    def seconds(self) -> float:
        """The duration, in seconds."""
        return self.samples / self.rate

    @property
    def resampled(self) -> int:
        """The number of samples at 16 kHz."""
        return math.ceil(self.samples * SAMPLE_RATE / self.rate)


def is_recording(path: Path) -> bool:
    """Return whether a file's suffix is that of audio, even of a kind that cannot be decoded."""
    return path.suffix.lower() in (*_SUFFIXES, *_UNDECODED)


def is_precomputed(path: Path) -> bool:
    """Return whether a file's suffix is that of precomputed features."""
    return path.suffix.lower() == ".npy"


def is_audio_input(path: Path) -> bool:
    """Return whether a file is a recording or precomputed features."""
    return is_recording(path) or is_precomputed(path)


def measure_audio(audio: AudioFile) -> AudioInfo:
    """Read all of a file and return its length: a header's may be a guess, and damage may come anywhere."""
    if not (len(audio.content) if isinstance(audio.content, bytes) else audio.content.stat().st_size):
        raise BadAudioError("empty")
    if audio.precomputed:
        frames = _map_precomputed(audio)
        for start in range(0, len(frames), _BLOCK):
            _check_values(frames[start : start + _BLOCK])
        info = AudioInfo(len(frames), _PRECOMPUTED_RATE, frames.shape[1])
    else:
        info = _measure_recording(audio.content)
    check_length(info)
    return info


def check_length(info: AudioInfo) -> None:
    """Raise a `BadAudioError` if a recording is too short or too long."""
    if info.seconds < _MIN_SECONDS:
        raise BadAudioError(f"too short: under {1000 * _MIN_SECONDS:.0f} ms" if info.samples else "empty")
    if info.seconds > _MAX_SECONDS:
        raise BadAudioError(f"too long: over {_MAX_SECONDS // 3600} hours")


def read_wave(audio: AudioFile, info: AudioInfo, seconds: range) -> NDArray[np.float32]:
    """Return these seconds of a recording as mono at 16 kHz, stopping early at its end."""
    first, last = (min(info.samples, second * info.rate) for second in (seconds.start, seconds.stop))
    with _open_audio(audio.content, info.piped) as file:
        skipped = info.skipped + first
        if skipped and file.can_seek():
            file.seek(skipped)
        else:
            for start in range(0, skipped, _BLOCK):
                file.read(min(_BLOCK, skipped - start), "float32")
        channels = file.read(last - first, "float32", always_2d=True)
    if len(channels) < last - first:
        raise BadAudioError("shorter than it was")
    wave: Any = sum(channels.T) / np.float32(channels.shape[1])
    if info.rate == SAMPLE_RATE:
        return wave
    length = AudioInfo(len(wave), info.rate).resampled
    wave = import_speech_library("soxr").resample(wave, info.rate, SAMPLE_RATE)
    return np.pad(wave[:length], (0, max(0, length - len(wave))))


def read_precomputed(audio: AudioFile, info: AudioInfo, seconds: range) -> Frames:
    """Return the frames of these seconds from a file of precomputed features."""
    frames = _map_precomputed(audio)[info.skipped : info.skipped + info.samples]
    frames = frames[seconds.start * _PRECOMPUTED_RATE : seconds.stop * _PRECOMPUTED_RATE]
    return np.array(frames, np.float32, order="C")


@contextmanager
def _open_audio(content: Path | bytes, piped: bool = False) -> Iterator[Any]:
    """Open a recording. If `piped`, libsndfile reads to the true end, and not to one that it has guessed."""
    soundfile = import_speech_library("soundfile")
    if isinstance(content, Path) and content.suffix.lower() in (*_UNDECODED, ".raw"):
        raise BadAudioError("unreadable: convert it to WAV, FLAC, OGG or MP3")
    source: Any = io.BytesIO(content) if isinstance(content, bytes) else content
    if isinstance(content, Path) and os.name == "posix":
        source = os.fsencode(content)  # its name need not be UTF-8
    try:
        with _reader_class()(_pipe_from(content) if piped else source) as file:
            yield file
    except soundfile.LibsndfileError as error:
        raise BadAudioError(f"unreadable: {error.error_string.rstrip('.')}") from None


def _mp3_states_its_length(content: Path | bytes) -> bool:
    """Return whether an MP3 has a Xing header. Raise if another file follows, which would not be read."""
    with _open_bytes(content) as file:
        tag = file.read(10)
        start = 10 + sum(byte << 7 * at for at, byte in enumerate(tag[:5:-1])) if tag[:3] == b"ID3" else 0
        file.seek(start)  # past any ID3 tag
        header = re.search(rb"(?s)(?:Xing|Info)\0\0\0(.).{4}(.{4})", file.read(64))
        if not header:
            return False
        if header[1][0] & 3 == 3:  # it has the count of bytes, after that of frames
            file.seek(start + int.from_bytes(header[2]))
            if re.match(rb"(?s)(TAG.{125})?(ID3|\xff[\xe0-\xff]).{2000}", file.read(4096)):
                raise BadAudioError("unreadable: it is several MP3 files joined, so encode it again as one")
    return True


def import_speech_library(name: str) -> Any:
    """Import a library of the `speech` extra, or say how to install it."""
    try:
        return import_module(name)
    except (ImportError, OSError) as error:  # the second, if libsndfile is missing
        raise InputError(f"Reading audio needs an extra: pip install 'etude[speech]' ({error}).") from None


@cache
def _reader_class() -> Any:
    """Return a subclass of `soundfile.SoundFile` that seeks only when told to."""
    plain = import_speech_library("soundfile").SoundFile

    class Reader(plain):  # type: ignore[misc, valid-type]
        def seekable(self) -> bool:
            """Deny it, or each read would seek, which upsets MP3 and fails in FLAC of unknown length."""
            return False

        def can_seek(self) -> bool:
            """Return whether the file really allows seeking, and its length is known."""
            return plain.seekable(self) and self.frames < _UNKNOWN_LENGTH

    return Reader


def _open_bytes(content: Path | bytes) -> BinaryIO:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def _pipe_from(content: Path | bytes) -> int:
    """Return a pipe that a thread feeds the content into. Closing the descriptor also ends the thread."""
    source, (reading, writing) = _open_bytes(content), os.pipe()

    def feed() -> None:
        # Once nobody reads, writing fails: as a broken pipe, or on Windows as an invalid argument.
        with suppress(OSError), source, os.fdopen(writing, "wb") as pipe:
            shutil.copyfileobj(source, pipe)

    threading.Thread(target=feed, daemon=True).start()
    return reading


def _measure_recording(content: Path | bytes) -> AudioInfo:
    with _open_audio(content) as file:
        rate, stated = file.samplerate, file.frames
        if rate not in _RATES:
            raise BadAudioError(f"unreadable: its sample rate is {rate:,} Hz")
        if file.format != "MP3" or _mp3_states_its_length(content):
            return AudioInfo(_count_samples(file), rate)
    with _open_audio(content, piped=True) as file:
        samples = _count_samples(file)
    return AudioInfo(samples, rate, piped=samples > stated)


def _count_samples(file: Any) -> int:
    samples = 0
    while samples <= _MAX_SECONDS * file.samplerate:
        block = file.read(_BLOCK, "float32")
        if not len(block):
            break
        _check_values(block)
        samples += len(block)
    return samples


def _map_precomputed(audio: AudioFile) -> Any:
    assert isinstance(audio.content, Path)
    try:
        frames = np.lib.format.open_memmap(audio.content, mode="r")  # which unpickles nothing
    except (OSError, ValueError, EOFError) as error:
        raise BadAudioError(f"unreadable: {error}") from None
    if frames.ndim != 2 or not frames.shape[1] or frames.dtype.kind not in "fiu":
        raise BadAudioError(
            f"unreadable: it holds {frames.dtype}{list(frames.shape)}, not numbers as [frames, bands]"
        )
    return frames


def _check_values(values: NDArray[Any]) -> None:
    if not -_MAX_VALUE < float(values.min()) <= float(values.max()) < _MAX_VALUE:
        raise BadAudioError("unreadable: it has values that are not finite, or are far too large")
