"""An altered spectrogram, shown to a person: in pictures, in words, and against a baseline."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from etude.data.alteration import Alteration, Altered, nearest_unaltered
from etude.data.features import Features, Frames, unstacked
from etude.objectives.illustration import Piece
from etude.observer import Picture


def panels(
    altered: Altered, predicted: Frames, true: Frames, features: Features, target: Features
) -> Picture:
    """Unstacked, and without the deltas."""
    each = {"altered": (altered.frames, features), "predicted": (predicted, target), "true": (true, target)}
    return {name: unstacked(frames, own.stack)[:, : own.bands] for name, (frames, own) in each.items()}


def frame_pieces(altered: Altered, alter: Alteration) -> list[Piece]:
    """The frames in order, and then the band."""
    if not (alter.time_share or alter.widest_band):
        return [Piece(f"[{len(altered.frames):,} frames]", "the true frames")]
    fate = "kept" if not altered.hidden else "replaced" if altered.frames[altered.spans].any() else "zeroed"
    pieces = []
    for chosen, run in groupby(altered.spans.tolist()):
        frames = f"{(count := len(list(run))):,} frame" + "s" * (count > 1)
        pieces.append(Piece(f"[{frames} {fate}]", "the true frames") if chosen else Piece(f"[{frames}]"))
    if (band := altered.band).stop > band.start:
        bands = (
            f"band {band.stop}" if band.stop == band.start + 1 else f"bands {band.start + 1} to {band.stop}"
        )
        pieces.append(Piece(f"[{bands} zeroed throughout]", "the true bands"))
    return pieces


def copy_error(targets: Sequence[Frames], hidden: Sequence[NDArray[np.bool_]]) -> float:
    """Summed over the `hidden` frames, had each been copied from the nearest that is not."""
    errors = (
        np.abs(target[spans] - target[nearest_unaltered(spans)]).mean(axis=1).sum()
        for target, spans in zip(targets, hidden, strict=True)
        if spans.any()
    )
    return float(sum(errors))
