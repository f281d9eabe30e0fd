"""Decoding one recording, or reading one file of precomputed features."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.data.features import SAMPLE_RATE, Frames
from etude.errors import DataError, InputError

_SUFFIXES = (
    ".wav",
    ".wave",
    ".flac",
    ".ogg",
    ".oga",
    ".opus",
    ".mp3",
    ".aif",
    ".aiff",
    ".au",
    ".caf",
    ".sph",
)
_UNDECODED = (".m4a", ".mp4", ".aac", ".wma", ".webm", ".amr")  # named and counted, not passed over
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.05, 24 * 3600
_RATES = range(1000, 768_001)
_PRECOMPUTED_RATE = 100
_LOUDEST = 1e9  # a float file may be scaled like integers; the powers of much more overflow
_BLOCK = 2**16


class Unusable(DataError):
    """The message says why, without naming the file."""


class Sound(NamedTuple):
    name: str  # for messages
    content: Path | bytes

    @property
    def precomputed(self) -> bool:
        return isinstance(self.content, Path) and is_precomputed(self.content)


class Extent(NamedTuple):
    samples: int  # or precomputed frames
    rate: int
    bands: int = 0  # of precomputed features

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    @property
    def resampled(self) -> int:
        return -(-self.samples * SAMPLE_RATE // self.rate)


def is_recording(path: Path) -> bool:
    return path.suffix.lower() in (*_SUFFIXES, *_UNDECODED)


def is_precomputed(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def is_sound(path: Path) -> bool:
    return is_recording(path) or is_precomputed(path)


def measured(sound: Sound) -> Extent:
    """Reads all of it: a header's length may be a guess, and damage may come anywhere."""
    if not (len(sound.content) if isinstance(sound.content, bytes) else sound.content.stat().st_size):
        raise Unusable("empty")
    if sound.precomputed:
        frames = _precomputed(sound)
        for start in range(0, len(frames), _BLOCK):
            _check_values(frames[start : start + _BLOCK])
        extent = Extent(len(frames), _PRECOMPUTED_RATE, frames.shape[1])
    else:
        with _opened(sound) as file:
            if file.samplerate not in _RATES:
                raise Unusable(f"unreadable: its sample rate is {file.samplerate:,} Hz")
            extent = Extent(0, file.samplerate)
            while extent.seconds <= _LONGEST_SECONDS and len(block := file.read(_BLOCK, "float32")):
                _check_values(block)
                extent = extent._replace(samples=extent.samples + len(block))
    if extent.seconds < _SHORTEST_SECONDS:
        raise Unusable(f"too short: under {1000 * _SHORTEST_SECONDS:.0f} ms" if extent.samples else "empty")
    if extent.seconds > _LONGEST_SECONDS:
        raise Unusable(f"too long: over {_LONGEST_SECONDS // 3600} hours")
    return extent


def read_wave(sound: Sound, extent: Extent, seconds: range) -> NDArray[np.float32]:
    """Mono, at 16 kHz. It stops early at the recording's end."""
    first, last = (min(extent.samples, second * extent.rate) for second in (seconds.start, seconds.stop))
    with _opened(sound) as file:
        if first:
            file.seek(first)
        channels = file.read(last - first, "float32", always_2d=True)
    if len(channels) < last - first:
        raise Unusable("shorter than it was")
    wave: Any = sum(channels.T) / np.float32(channels.shape[1])
    if extent.rate == SAMPLE_RATE:
        return wave
    wave, length = (
        _library("soxr").resample(wave, extent.rate, SAMPLE_RATE),
        Extent(len(wave), extent.rate).resampled,
    )
    return np.pad(wave[:length], (0, max(0, length - len(wave))))


def read_precomputed(sound: Sound, seconds: range) -> Frames:
    frames = _precomputed(sound)[seconds.start * _PRECOMPUTED_RATE : seconds.stop * _PRECOMPUTED_RATE]
    return np.array(frames, np.float32, order="C")


def _precomputed(sound: Sound) -> Any:
    assert isinstance(sound.content, Path)
    try:
        frames = np.lib.format.open_memmap(sound.content, mode="r")  # which unpickles nothing
    except (OSError, ValueError, EOFError) as error:
        raise Unusable(f"unreadable: {error}") from None
    if frames.ndim != 2 or not frames.shape[1] or frames.dtype.kind not in "fiu":
        raise Unusable(
            f"unreadable: it holds {frames.dtype}{list(frames.shape)}, not numbers as [frames, bands]"
        )
    return frames


def _check_values(values: NDArray[Any]) -> None:
    if not -_LOUDEST < float(values.min()) <= float(values.max()) < _LOUDEST:
        raise Unusable("unreadable: it has values that are not finite, or are far too large")


@contextmanager
def _opened(sound: Sound) -> Iterator[Any]:
    soundfile, content = _library("soundfile"), sound.content
    try:
        with soundfile.SoundFile(io.BytesIO(content) if isinstance(content, bytes) else content) as file:
            yield file
    except soundfile.LibsndfileError as error:
        if isinstance(content, Path) and content.suffix.lower() in _UNDECODED:
            raise Unusable("unreadable: convert it to WAV, FLAC, OGG or MP3") from None
        raise Unusable(f"unreadable: {error.error_string.rstrip('.')}") from None


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except (ImportError, OSError) as error:  # the second, if libsndfile is missing
        raise InputError(f"Reading audio needs an extra: pip install 'etude[speech]' ({error}).") from None
