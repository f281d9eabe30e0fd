"""Decoding one recording, or reading one file of precomputed features."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.data.decoding import BLOCK, UNDECODED, Unusable, library, mp3_states_its_length, opened, skip
from etude.data.features import SAMPLE_RATE, Frames

_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph")
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.05, 24 * 3600
_RATES = range(1000, 768_001)
_PRECOMPUTED_RATE = 100
_LOUDEST = 1e9  # a float file may be scaled like integers; the powers of much more overflow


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


def is_sound(path: Path) -> bool:
    return is_recording(path) or is_precomputed(path)


def measured(sound: Sound) -> Extent:
    """Reads all of it: a header's length may be a guess, and damage may come anywhere."""
    if not (len(sound.content) if isinstance(sound.content, bytes) else sound.content.stat().st_size):
        raise Unusable("empty")
    if sound.precomputed:
        frames = _precomputed(sound)
        for start in range(0, len(frames), BLOCK):
            _check_values(frames[start : start + BLOCK])
        extent = Extent(len(frames), _PRECOMPUTED_RATE, frames.shape[1])
    else:
        extent = _decoded_extent(sound.content)
    check_length(extent)
    return extent


def check_length(extent: Extent) -> None:
    if extent.seconds < _SHORTEST_SECONDS:
        raise Unusable(f"too short: under {1000 * _SHORTEST_SECONDS:.0f} ms" if extent.samples else "empty")
    if extent.seconds > _LONGEST_SECONDS:
        raise Unusable(f"too long: over {_LONGEST_SECONDS // 3600} hours")


def read_wave(sound: Sound, extent: Extent, seconds: range) -> NDArray[np.float32]:
    """Mono, at 16 kHz. It stops early at the recording's end."""
    first, last = (min(extent.samples, second * extent.rate) for second in (seconds.start, seconds.stop))
    with opened(sound.content, extent.piped) as file:
        skip(file, extent.skipped + first)
        channels = file.read(last - first, "float32", always_2d=True)
    if len(channels) < last - first:
        raise Unusable("shorter than it was")
    wave: Any = sum(channels.T) / np.float32(channels.shape[1])
    if extent.rate == SAMPLE_RATE:
        return wave
    wave, length = (
        library("soxr").resample(wave, extent.rate, SAMPLE_RATE),
        Extent(len(wave), extent.rate).resampled,
    )
    return np.pad(wave[:length], (0, max(0, length - len(wave))))


def read_precomputed(sound: Sound, extent: Extent, seconds: range) -> Frames:
    frames = _precomputed(sound)[extent.skipped : extent.skipped + extent.samples]
    frames = frames[seconds.start * _PRECOMPUTED_RATE : seconds.stop * _PRECOMPUTED_RATE]
    return np.array(frames, np.float32, order="C")


def _decoded_extent(content: Path | bytes) -> Extent:
    with opened(content) as file:
        rate, stated = file.samplerate, file.frames
        if rate not in _RATES:
            raise Unusable(f"unreadable: its sample rate is {rate:,} Hz")
        if file.format != "MP3" or mp3_states_its_length(content):
            return Extent(_samples_in(file), rate)
    with opened(content, piped=True) as file:
        return Extent(samples := _samples_in(file), rate, piped=samples > stated)


def _samples_in(file: Any) -> int:
    samples = 0
    while samples <= _LONGEST_SECONDS * file.samplerate and len(block := file.read(BLOCK, "float32")):
        _check_values(block)
        samples += len(block)
    return samples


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
