"""Cutting a long recording into parts that a model can read, at pauses, so that no word is cut in two."""

import numpy as np

from etude.data.audio.clips import Clip, read_waves
from etude.data.audio.features import SAMPLE_RATE

_PAUSE_SECONDS = 0.2
_SEARCHED_SHARE = 1 / 3  # of a part, at its end
_SHORTEST_SECONDS = 0.1


def cut_at_pauses(clip: Clip, longest: float) -> list[Clip]:
    """Return segments of at most `longest` seconds, each ending at the quietest moment near its limit."""
    parts, start, rate = [], 0, clip.info.rate
    size = max(1, int(longest * rate))
    while clip.info.samples - start > size:
        limit = min(start + size, max(start + 1, clip.info.samples - int(_SHORTEST_SECONDS * rate)))
        searched = max(start + 1, limit - int(size * _SEARCHED_SHARE))
        stop = limit if clip.info.bands else searched + _find_pause(clip.segment(searched, limit))
        parts.append(clip.segment(start, stop))
        start = stop
    return [*parts, clip.segment(start, clip.info.samples)] if parts else [clip]


def _find_pause(clip: Clip) -> int:
    """Return the sample in the middle of the clip's quietest stretch."""
    (wave,) = read_waves([clip])
    width = min(len(wave), int(_PAUSE_SECONDS * SAMPLE_RATE))
    energy = np.cumsum(np.square(np.append(0, wave), dtype=np.float64))
    quietest = int(np.argmin(energy[width:] - energy[: len(energy) - width]))
    return (quietest + width // 2) * clip.info.rate // SAMPLE_RATE
