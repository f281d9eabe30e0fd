"""Altering a spectrogram in time, in frequency and by noise (Liu et al., 2020 and 2021)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.data.features import Features, Frames

_ZEROED, _SUBSTITUTED = 0.8, 0.1  # the spans of the other utterances stay as they are


class Altered(NamedTuple):
    frames: Frames
    spans: NDArray[np.bool_]  # [frames]: those that were chosen
    hidden: bool  # whether they were changed
    band: slice  # of the bands


@dataclass(frozen=True)
class Alteration:
    features: Features
    time_share: float
    span_widths: tuple[int, int]  # the least and the most
    span_spacing: float  # in widths; 0 lets spans overlap
    widest_band: int

    def __call__(self, clean: Frames, random: np.random.Generator) -> Altered:
        frames, spans, hidden = clean.copy(), np.zeros(len(clean), np.bool_), False
        if self.time_share:
            # A very short clip keeps something to go by.
            width = min(int(random.integers(*self.span_widths, endpoint=True)), max(1, len(clean) // 2))
            chosen, draw = (
                self._starts(len(clean), width, random)[:, None] + np.arange(width),
                random.random(),
            )
            spans[chosen], hidden = True, draw < _ZEROED + _SUBSTITUTED
            if draw < _ZEROED:
                frames[spans] = 0
            elif hidden:
                others = random.integers(len(clean) - width + 1, size=(len(chosen), 1))
                frames[chosen] = clean[others + np.arange(width)]
        height = int(random.integers(self.widest_band + 1))
        band = slice(lowest := int(random.integers(self.features.bands - height + 1)), lowest + height)
        frames.reshape(-1, self.features.bands)[:, band] = 0  # in each stacked frame, and in the deltas too
        return Altered(frames, spans, hidden, band)

    def scored(self, altered: Altered, target: Features) -> NDArray[np.bool_]:
        """[frames, stack * width]: the cells of the target that the loss reads."""
        if target.kind == self.features.kind:
            in_band = np.zeros(target.bands, np.bool_)
            in_band[altered.band] = True
        else:
            in_band = self.features.linear_bins(altered.band)
        everything = not (self.time_share or self.widest_band)
        return altered.spans[:, None] | np.tile(in_band | everything, target.stack * (1 + target.deltas))

    def _starts(self, length: int, width: int, random: np.random.Generator) -> NDArray[np.int64]:
        last, spacing = max(length - width - 1, 0), round(width * self.span_spacing)
        places = np.arange(random.integers(min(spacing, last + 1)) if spacing else 0, last + 1, spacing or 1)
        count = max(1, round(self.time_share * length / width))
        return random.choice(places, min(count, len(places)), replace=False)


def nearest_unaltered(spans: NDArray[np.bool_]) -> NDArray[np.intp]:
    """For each frame of the spans, the nearest that is in none. There must be one."""
    chosen, kept = np.flatnonzero(spans), np.flatnonzero(~spans)
    following = np.searchsorted(kept, chosen)
    before, after = kept[np.maximum(following - 1, 0)], kept[np.minimum(following, len(kept) - 1)]
    return np.where(np.abs(chosen - before) <= np.abs(after - chosen), before, after)
