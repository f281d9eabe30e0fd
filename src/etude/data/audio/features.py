"""Spectrogram features, as librosa defines them by default."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from etude.model.config import LINEAR_BINS, WAVE, TransformerConfig

Frames = NDArray[np.float32]  # [frames, width]

SAMPLE_RATE = 16000
PRECOMPUTED = "precomputed"
_FRAMING = {"fbank": (400, 400, 160), "mel": (2048, 800, 200), "linear": (2048, 800, 200)}  # FFT, window, hop
_FRAMING[WAVE] = 400, 400, 320  # as wav2vec2 and Whisper frame it themselves
_PRE_EMPHASIS = 0.97
_POWER_FLOOR = 1e-6
_DELTA_WIDTH = 9
_MIN_STD = 1e-3  # in silence, or above a telephone's band, only rounding noise is left to scale up
_FRAMES_AT_ONCE = 256  # their spectra stay in the cache


@dataclass(frozen=True)
class FeatureConfig:
    """Which features a speech model reads, and the steps that compute them from a wave."""

    kind: str  # fbank, mel, linear, precomputed, or wave for a model that reads the samples
    bands: int
    deltas: int = 0
    normalise: bool = True
    stack: int = 1  # a model reads this many frames as one

    @property
    def width(self) -> int:
        """The number of values in a frame, before stacking."""
        return self.bands * (1 + self.deltas)

    @property
    def frames_per_second(self) -> int:
        """The frame rate. Precomputed features are taken to have the usual 100."""
        return SAMPLE_RATE // _FRAMING.get(self.kind, _FRAMING["fbank"])[2]

    @property
    def linear(self) -> "FeatureConfig":
        """The config of a linear spectrogram that is normalised and stacked like this one."""
        return replace(self, kind="linear", bands=LINEAR_BINS, deltas=0)

    def count_frames(self, samples: int) -> int:
        """Return the number of frames in this many samples at 16 kHz."""
        return 1 + samples // _FRAMING[self.kind][2]

    def compute_bands(self, wave: NDArray[np.float32]) -> Frames:
        """Return the spectrogram of a mono wave at 16 kHz, before deltas and normalisation."""
        size, length, hop = _FRAMING[self.kind]
        if self.kind == "linear":
            wave = np.append(wave[:1], wave[1:] - np.float32(_PRE_EMPHASIS) * wave[:-1])
        windows = sliding_window_view(np.pad(wave, length // 2), length)[::hop]
        result = np.empty((len(windows), self.bands), np.float32)
        for start in range(0, len(windows), _FRAMES_AT_ONCE):
            some = slice(start, start + _FRAMES_AT_ONCE)
            # Where a window lies in the transform's length changes only the phases.
            magnitudes = np.abs(np.fft.rfft(windows[some] * _hann(length), size))
            result[some] = _decibels(magnitudes) if self.kind == "linear" else self._log_mel(magnitudes)
        return result

    def with_deltas(self, bands: Frames) -> Frames:
        """Append each frame's derivatives in time."""
        return np.hstack([bands, *(_delta(bands, order + 1) for order in range(self.deltas))])

    def normalised(self, frames: Frames) -> Frames:
        """Scale each band to zero mean and unit variance, if `normalise` is set."""
        if not self.normalise:
            return frames
        centred = frames - frames.mean(axis=0, dtype=np.float64).astype(np.float32)
        return centred / np.maximum(np.sqrt(np.square(centred).mean(axis=0)), np.float32(_MIN_STD))

    def linear_bins(self, bands: slice) -> NDArray[np.bool_]:
        """Return which linear bins these mel bands are made from."""
        return np.asarray(mel_filters(_FRAMING[self.kind][0], self.bands)[bands].any(axis=0))

    def _log_mel(self, magnitudes: NDArray[Any]) -> NDArray[Any]:
        """Apply the mel filters. They have few bins each, and a matmul's last bits may depend on threads."""
        bins, weights, starts = _sparse_filters(_FRAMING[self.kind][0], self.bands)
        return np.log(np.add.reduceat(np.square(magnitudes)[:, bins] * weights, starts, 1) + _POWER_FLOOR)


def input_features(model: TransformerConfig) -> FeatureConfig:
    """Return the features that a speech model reads."""
    assert model.features is not None
    return FeatureConfig(model.features, model.bands, model.deltas, model.normalise, model.stack)


def target_features(model: TransformerConfig) -> FeatureConfig:
    """Return the features that a speech model predicts in pre-training."""
    return input_features(model).linear if model.target == "linear" else input_features(model)


def stack_frames(frames: Frames, stack: int) -> Frames:
    """Join every `stack` frames into one. What is left over is dropped."""
    return frames[: len(frames) // stack * stack].reshape(-1, stack * frames.shape[1])


def unstack_frames(frames: Frames, stack: int) -> Frames:
    """Undo `stack_frames`."""
    return frames.reshape(-1, frames.shape[1] // stack)


@cache
def mel_filters(size: int, bands: int) -> Frames:
    """Return [bands, bins]: triangles of equal area on Slaney's scale, which is linear up to 1 kHz."""
    step = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(SAMPLE_RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))[:, None]
    hertz, (low, peak, high) = np.fft.rfftfreq(size, 1 / SAMPLE_RATE), (edges[:-2], edges[1:-1], edges[2:])
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    return (triangles * 2 / (high - low)).astype(np.float32)


@cache
def _sparse_filters(size: int, bands: int) -> tuple[NDArray[np.intp], Frames, NDArray[np.intp]]:
    """Return the bins and weights of one filter after another, and where each filter begins."""
    filters = mel_filters(size, bands)
    used = filters > 0
    used[:, 0] |= ~used.any(axis=1)  # one that falls between two bins still needs a term
    owners, bins = used.nonzero()
    return bins, filters[used], np.searchsorted(owners, np.arange(bands))


@cache
def _hann(length: int) -> NDArray[np.float32]:
    return np.hanning(length + 1)[:-1].astype(np.float32)


def _decibels(magnitudes: NDArray[Any]) -> NDArray[Any]:
    """Map magnitudes from -80 to 20 dB onto 0 to 1."""
    return ((20 * np.log10(np.maximum(magnitudes, 1e-5)) + 80) / 100).clip(0, 1)


def _delta(frames: Frames, order: int) -> Frames:
    """Return the derivative of a polynomial fitted to nine frames: near an end, the nearest nine."""
    width = min(_DELTA_WIDTH, len(frames))
    places = len(frames) - width + 1
    inner = sum(weight * frames[at : at + places] for at, weight in enumerate(_delta_weights(width, order)))
    return np.pad(np.asarray(inner, np.float32), (((width - 1) // 2, width // 2), (0, 0)), mode="edge")


@cache
def _delta_weights(width: int, order: int) -> NDArray[np.float32]:
    offsets = np.arange(width) - (width - 1) / 2
    leading = offsets**order - np.mean(offsets**order)  # orthogonal to the lower powers, up to the second
    return (math.factorial(order) * leading / np.square(leading).sum()).astype(np.float32)
