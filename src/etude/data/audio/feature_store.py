"""The features of clips: computed when they are read, or once into a memory-mapped cache.

Both give the same bits. A long recording is taken in parts, so that neither has to hold all of one.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from etude.data.audio.clips import Clip
from etude.data.audio.decoding import BadAudioError, read_precomputed, read_wave
from etude.data.audio.features import FeatureConfig, Frames, stack_frames
from etude.data.io.cache import Cache, parallel_map
from etude.errors import DataError
from etude.utils.logging import report_progress

_LONGEST_PART_SECONDS = 40  # longer than any utterance in LibriSpeech, so those are normalised whole
_FILE = "frames.f32"


class ClipSlice(NamedTuple):
    """A range of a clip, in stacked frames."""

    clip: Clip
    start: int
    stop: int

    @classmethod
    def whole(cls, clip: Clip, features: FeatureConfig) -> "ClipSlice":
        """Return the slice that covers a clip."""
        return cls(clip, 0, max(1, clip.frames(features) // features.stack))

    @property
    def length(self) -> int:
        return self.stop - self.start

    def chunks(self, longest: int) -> list["ClipSlice"]:
        """Cut the slice into as few equal parts as keep each within `longest`."""
        count = math.ceil(self.length / longest)
        cuts = [self.start + self.length * index // count for index in range(count + 1)]
        return [ClipSlice(self.clip, start, stop) for start, stop in pairwise(cuts)]

    def cropped(self, longest: int, random: np.random.Generator) -> "ClipSlice":
        """Return a random part of at most `longest` frames."""
        start = self.start + int(random.integers(max(0, self.length - longest) + 1))
        return ClipSlice(self.clip, start, min(self.stop, start + longest))


class FeatureReader:
    """Reads the features of clips, decoding and computing them each time."""

    def __init__(self, features: FeatureConfig) -> None:
        self.features = features

    def read(self, slices: Sequence[ClipSlice]) -> list[Frames]:
        """Return the features of each slice, as [length, stack * width]."""
        stack = self.features.stack
        requests = [
            (clip, range(start * stack, min(clip.frames(self.features), stop * stack)))
            for clip, start, stop in slices
        ]
        stacked = []
        for frames in self._frames(requests):
            if len(frames) < stack:
                frames = np.pad(frames, ((0, stack - len(frames)), (0, 0)), "edge")
            stacked.append(stack_frames(frames, stack))
        return stacked

    def _frames(self, requests: Sequence[tuple[Clip, range]]) -> Iterator[Frames]:
        needed = [
            [part for part in self._parts(clip) if part.start < frames.stop and frames.start < part.stop]
            for clip, frames in requests
        ]
        pairs = zip(requests, needed, strict=True)
        jobs = {(clip.digest, part): (clip, part) for (clip, _), parts in pairs for part in parts}
        done = dict(zip(jobs, parallel_map(self._compute, jobs.values()), strict=True))
        for (clip, frames), parts in zip(requests, needed, strict=True):
            joined = np.concatenate([done[clip.digest, part] for part in parts])
            yield joined[frames.start - parts[0].start : frames.stop - parts[0].start]

    def _parts(self, clip: Clip) -> list[range]:
        """Cut a clip's frames at whole seconds, where a frame and a sample at any rate fall together."""
        seconds, rate = int(clip.info.seconds), self._frame_rate(clip)
        count = max(1, math.ceil(seconds / _LONGEST_PART_SECONDS))
        cuts = [rate * (seconds * index // count) for index in range(count)]
        return [range(start, stop) for start, stop in pairwise([*cuts, clip.frames(self.features)])]

    def _frame_rate(self, clip: Clip) -> int:
        return clip.info.rate if clip.info.bands else self.features.frames_per_second

    def _compute(self, job: tuple[Clip, range]) -> Frames:
        """Compute one part. With a second to spare on each side, only normalisation notices the cut."""
        (clip, part), features, rate = job, self.features, self._frame_rate(job[0])
        seconds = range(max(0, part.start // rate - 1), part.stop // rate + 2)
        try:
            if clip.info.bands:
                bands = read_precomputed(clip.file, clip.info, seconds)
            else:
                bands = features.compute_bands(read_wave(clip.file, clip.info, seconds))
        except BadAudioError as error:
            remedy = "If it has only moved, the run resumes with the new path."
            raise DataError(f"{clip.file.name} is now {error}. {remedy}") from None
        skipped = part.start - seconds.start * rate
        return features.normalised(features.with_deltas(bands)[skipped : skipped + len(part)])


class CachedFeatureReader(FeatureReader):
    """Reads features from the cache, which has an entry for each group of clips, such as one table's."""

    def __init__(self, features: FeatureConfig, groups: Iterable[Sequence[Clip]], cache: Cache) -> None:
        super().__init__(features)
        self._locations: dict[str, tuple[Frames, int]] = {}
        for group in groups:
            self._open(sorted({c.digest: c for c in group}.values(), key=lambda c: c.digest), cache)

    def _open(self, clips: Sequence[Clip], cache: Cache) -> None:
        *starts, total = accumulate((clip.frames(self.features) for clip in clips), initial=0)

        def build(folder: Path) -> None:
            jobs, done = ((clip, part) for clip in clips for part in self._parts(clip)), 0
            with (folder / _FILE).open("wb") as file:
                for frames in parallel_map(self._compute, jobs):
                    file.write(np.ascontiguousarray(frames, "<f4").data)
                    done += len(frames)
                    report_progress(f"Computing {self.features.kind} features", done, total)

        key = [asdict(replace(self.features, stack=1)), [clip.digest for clip in clips]]
        path = cache.entry("features", key, build) / _FILE
        if not path.is_file() or path.stat().st_size != 4 * total * self.features.width:
            raise DataError(f"The cached features in {path.parent} are damaged. Delete that folder.")
        mapped = np.asarray(np.memmap(path, "<f4", "r", shape=(total, self.features.width)))
        self._locations |= {clip.digest: (mapped, start) for clip, start in zip(clips, starts, strict=True)}

    def _frames(self, requests: Sequence[tuple[Clip, range]]) -> Iterator[Frames]:
        for clip, frames in requests:
            mapped, start = self._locations[clip.digest]
            yield mapped[start + frames.start : start + frames.stop]
