"""From rows that name recordings to clips: recordings, or segments of them, that are hashed and checked.

The steps are `read_audio_rows`, `locate_audio`, `measure_clips` and `apply_segments`. A recording that cannot
be used becomes a `BadClip` and not an error, so that all of them are reported together.

A `FeatureReader` computes the features of clips when they are read, or once into a memory-mapped cache. Both
give the same bits. A long recording is taken in parts, so that neither has to hold all of one.
"""

import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from etude.data.audio.decoding import (
    AudioFile,
    AudioInfo,
    BadAudioError,
    check_length,
    is_audio_input,
    measure_audio,
    read_precomputed,
    read_wave,
)
from etude.data.audio.features import PRECOMPUTED, FeatureConfig, Frames, stack_frames
from etude.data.io.cache import Cache, parallel_map
from etude.data.io.columns import ColumnChoice, find_columns, unclear_column_error
from etude.data.io.downloads import fetch_each, fetch_optional, resolve_url, restore_urls
from etude.data.io.rows import (
    RECORDING,
    Row,
    is_blank,
    normalize_name,
    parse_number,
    quote_value,
    sample_evenly,
)
from etude.data.io.tables import read_table_or_lines
from etude.errors import DataError
from etude.model.config import WAVE
from etude.utils.files import display_path, read_json, write_json, write_text
from etude.utils.logging import quote_data, report_progress
from etude.utils.urls import is_url, split_url, strip_credentials

AUDIO = "audio"
_SAMPLED_ROWS = 20
_MAX_LISTED = 20

_UNIT = "(times?)?(s|secs?|seconds|ms)?"
_START = re.compile(f"(segment)?(start|begin|onset){_UNIT}")
_END = re.compile(f"(segment)?(end|stop){_UNIT}")
_OFFSET = re.compile(f"offset{_UNIT}")  # an end beside `onset`, and otherwise a start
_DURATION = re.compile(f"(duration|dur){_UNIT}")
_CLOCK = re.compile(r"(?:(\d{1,3}):)?(\d{1,4}):(\d\d(?:[.,]\d+)?)")
_SLACK_SECONDS = 0.25  # times are rounded, and programs disagree on the length of an MP3
_MIN_RECORDINGS, _MIN_PER_CLASS = 10, 3
_REMEDY = "To read the recordings whole, rename the columns, or train with data.segment_columns=[]"
_MAX_PART_SECONDS = 40  # longer than any utterance in LibriSpeech, so those are normalised whole
_FEATURES_FILE = "frames.f32"


class Clip(NamedTuple):
    """A usable recording, or a segment of one."""

    file: AudioFile
    digest: str  # of the recording, and for a segment also of where it lies
    info: AudioInfo

    @property
    def recording(self) -> str:
        """The digest of the whole recording."""
        return self.digest.partition(":")[0]

    def segment(self, start: int, stop: int) -> "Clip":
        """Return the part between two of its samples."""
        info = self.info._replace(samples=stop - start, skipped=self.info.skipped + start)
        return Clip(self.file, f"{self.digest}:{start}-{stop}", info)

    def frames(self, features: FeatureConfig) -> int:
        """Return the number of frames of these features that the clip has."""
        return self.info.samples if self.info.bands else features.count_frames(self.info.resampled)

    def check_fit(self, features: FeatureConfig) -> None:
        """Raise unless a model with these features can read the clip. A .npy replaces the filter bank."""
        if not self.info.bands and features.kind == PRECOMPUTED:
            raise DataError(f"{self.file.name} is a recording, but the model reads precomputed features.")
        if self.info.bands and features.kind == WAVE:
            raise DataError(f"{self.file.name} has precomputed features, but the model reads recordings.")
        if self.info.bands not in (0, features.bands):
            raise DataError(
                f"{self.file.name} has shape [{self.info.samples}, {self.info.bands}], "
                f"but the model reads [frames, {features.bands}]."
            )


class BadClip(NamedTuple):
    """A recording that cannot be used, and why."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name} is {self.reason}"


def read_audio_rows(path: Path, encoding: str | None = None, every_row: bool = False) -> Iterator[Row]:
    """Yield the rows of a table or a list of paths. A recording is a row itself, labelled by its folder."""
    if is_audio_input(path):
        fields = {AUDIO: restore_urls(display_path(path)), "folder": path.absolute().parent.name}
        return iter([Row(path, 1, fields, RECORDING)])
    rows = read_table_or_lines(path, encoding, every_row, AUDIO)
    return (row for row in rows if every_row or not all(map(is_blank, row.fields.values())))


def detect_audio_columns(rows: Sequence[Row]) -> list[str]:
    """Return the columns that mostly name audio files, or hold them."""
    some = sample_evenly(rows, _SAMPLED_ROWS)
    counts = Counter(name for row in some for name, value in row.fields.items() if _is_audio_cell(value))
    return [name for name, count in counts.items() if 2 * count > len(some)]


def find_audio_column(rows: Sequence[Row], chosen: ColumnChoice) -> str:
    """Return the chosen column, or the one called `audio`, or the only one with audio in it."""
    found = find_columns(rows, chosen, [AUDIO]) or detect_audio_columns(rows)
    if len(found) != 1:
        raise unclear_column_error(rows[0], "the audio", chosen.key.replace("text", "audio"))
    return found[0]


def locate_audio(rows: Sequence[Row], column: str, key: str) -> list[AudioFile | BadClip]:
    """Find the file that each row names in `column`, downloading those that are at a URL."""
    locate = partial(_locate, column=column, key=key)

    some = (row for row in sample_evenly(rows, _SAMPLED_ROWS) if not row.is_recording)
    if any(resolve_url(row.path, "") or is_url(row.value(column, key)) for row in some):
        return fetch_each(locate, rows, "Fetching recordings")
    return list(map(locate, rows))


def hash_audio(files: Sequence[AudioFile | BadClip], cache: Cache) -> list[str]:
    """Return the SHA-256 of each file, or an empty string for a bad one."""
    contents = [sound.content if isinstance(sound, AudioFile) else b"" for sound in files]
    of_files = iter(cache.digests([content for content in contents if isinstance(content, Path)]))
    digests = []
    for content in contents:
        if isinstance(content, Path):
            digests.append(next(of_files))
        else:
            digests.append(hashlib.sha256(content).hexdigest() if content else "")
    return digests


def measure_clips(files: Sequence[AudioFile | BadClip], cache: Cache) -> list[Clip | BadClip]:
    """Turn files into clips. Each is read through once, and what that showed is cached."""
    digests = hash_audio(files, cache)

    def survey(folder: Path) -> None:
        distinct = dict(zip(contents, files, strict=True))  # many segments may share one recording
        found = {}
        for content, each in zip(distinct, parallel_map(_info_or_reason, distinct.values()), strict=True):
            found[content] = each
            report_progress("Checking recordings", len(found), len(distinct))
        write_json(folder / "extents.json", {"extents": [found[content] for content in contents]})

    precomputed = [isinstance(sound, AudioFile) and sound.precomputed for sound in files]
    contents, key = list(zip(digests, precomputed, strict=True)), [digests, precomputed]
    infos = read_json(cache.entry("recordings", key, survey) / "extents.json", DataError)["extents"]
    return list(map(_to_clip, files, digests, infos))


def report_bad_clips(
    found: Sequence[Clip | BadClip], cache: Cache, others_usable: bool = False
) -> str | None:
    """Return a report of the bad clips, if any. Raise if all are bad, unless there are `others_usable`."""
    bad = [each for each in found if isinstance(each, BadClip)]
    if not bad:
        return None
    kinds = Counter(clip.reason.partition(":")[0] for clip in bad)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
    lines = list(map(str, bad))
    if len(lines) > _MAX_LISTED:
        text = "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace").decode()
        listing = cache.entry("unusable", text, lambda to: write_text(to / "files.txt", text)) / "files.txt"
        lines[_MAX_LISTED:] = [f"All of them are in {listing}"]
    report = "\n  ".join([f"{len(bad):,} of {len(found):,} recordings cannot be used ({counts}):", *lines])
    if len(bad) == len(found) and not others_usable:
        raise DataError(report)
    return report


def without_audio_bytes(row: Row) -> Row:
    """Return a row fit to write beside an answer: a cell that holds a recording keeps only its name."""
    held = {name: value.get("path") for name, value in row.fields.items() if _holds_bytes(value)}
    return Row(row.path, row.number, row.fields | held, row.unit)


def _holds_bytes(value: Any) -> bool:
    """Return whether a cell holds a recording, as the `datasets` library saves one in Parquet."""
    return isinstance(value, dict) and isinstance(value.get("bytes"), bytes)


def _is_audio_cell(value: Any) -> bool:
    value = value.get("path") if isinstance(value, dict) and not _holds_bytes(value) else value
    value = split_url(value)[1] if is_url(value) else value
    return _holds_bytes(value) or (isinstance(value, str) and is_audio_input(Path(value.strip())))


def _locate(row: Row, column: str, key: str) -> AudioFile | BadClip:
    column = AUDIO if row.is_recording else column
    value = row.value(column, key)
    if _holds_bytes(value):
        return AudioFile(row.place, value["bytes"])
    value = value.get("path", value) if isinstance(value, dict) else value
    if is_blank(value):
        return BadClip(row.place, "missing: the row names no file")
    if not isinstance(value, str):
        raise row.error(f"{column!r} should name a file of audio, not {quote_value(value)}")
    for path in [row.path] if row.is_recording else _candidate_paths(row, value):
        try:
            with path.open("rb"):
                return AudioFile(display_path(path), path)
        except PermissionError as error:
            return BadClip(display_path(path), f"unreadable: {error.strerror}")
        except (OSError, ValueError):
            continue
    name = strip_credentials(value) if is_url(value) else value
    reason = "missing" if row.is_recording else f"missing: named in {row.place}"
    return BadClip(quote_data(name[:200]), reason)


def _candidate_paths(row: Row, name: str) -> Iterator[Path]:
    """Yield where `name` may be: beside the table, wherever that came from; then in the working directory."""
    spellings = dict.fromkeys([name, name.strip(), name.strip().replace("\\", "/")])
    yield from (row.path.parent / spelling for spelling in spellings)
    for spelling in spellings:
        url = spelling if is_url(spelling) else resolve_url(row.path, spelling)
        copy = fetch_optional(url, row.place) if url else None
        if copy:
            yield copy
    yield from map(Path, spellings)


def _to_clip(sound: AudioFile | BadClip, digest: str, info: Any) -> Clip | BadClip:
    if isinstance(sound, BadClip):
        return sound
    return BadClip(sound.name, info) if isinstance(info, str) else Clip(sound, digest, AudioInfo(*info))


def _info_or_reason(sound: AudioFile | BadClip) -> AudioInfo | str | None:
    try:
        return measure_audio(sound) if isinstance(sound, AudioFile) else None
    except BadAudioError as error:
        return str(error)


class TimeColumns(NamedTuple):
    """The columns that bound a segment of a recording."""

    start: str
    end: str  # or the duration


def find_time_columns(row: Row, chosen: Sequence[str] | None = None) -> TimeColumns | None:
    """Return the columns that bound this row's segment: the `chosen` ones, or those with standard names."""
    if chosen is not None:
        if not chosen or row.is_recording:
            return None
        if len(chosen) != 2:
            raise row.error("data.segment_columns should name two columns: a start, and an end or a duration")
        for column in chosen:
            row.value(column, "data.segment_columns")  # which refuses one that the table lacks
        return TimeColumns(*chosen)

    bare = {name: re.sub(r"[()\[\]]", "", normalize_name(name)) for name in row.fields}

    def matching(*patterns: re.Pattern[str]) -> list[str]:
        return [name for pattern in patterns for name in bare if pattern.fullmatch(bare[name])]

    starts = matching(_START) or matching(_OFFSET)
    if not starts:
        return None
    ends = [name for name in matching(_END, _OFFSET, _DURATION) if name not in starts]
    if not ends:
        raise row.error(f"{starts[0]!r} starts a segment, but no column gives its end or duration. {_REMEDY}")
    return TimeColumns(starts[0], ends[0])


def apply_segments(
    found: Sequence[Clip | BadClip], rows: Sequence[Row], chosen: Sequence[str] | None = None
) -> list[Clip | BadClip]:
    """Narrow each row's recording to the segment that the row gives, if it gives one."""
    segments = []
    for clip, row in zip(found, rows, strict=True):
        columns = find_time_columns(row, chosen)
        segments.append(_cut_segment(clip, row, columns) if columns and isinstance(clip, Clip) else clip)
    return segments


def can_hold_out_recordings(clips: Sequence[Clip], classes: Sequence[Hashable]) -> bool:
    """Return whether a split can keep each recording's segments together, as they share a voice and a room.

    With only a few recordings it cannot: it would hold out a whole class, or nothing.
    """
    by_class: dict[Hashable, set[str]] = defaultdict(set)
    for clip, label in zip(clips, classes, strict=True):
        by_class[label].add(clip.recording)
    enough = len({clip.recording for clip in clips}) >= _MIN_RECORDINGS
    return enough and median(map(len, by_class.values())) >= _MIN_PER_CLASS


def _cut_segment(clip: Clip, row: Row, columns: TimeColumns) -> Clip | BadClip:
    whole = clip.info
    start, end = _segment_bounds(row, columns, whole.seconds)
    if abs(end - start - whole.seconds) <= _SLACK_SECONDS < start:
        return clip  # the file is the segment already, and the times say where it was cut from
    if not 0 <= start <= end <= whole.seconds + _SLACK_SECONDS:
        raise row.error(
            f"{columns.start!r} and {columns.end!r} give no segment of the recording's {whole.seconds:.2f} "
            f"seconds. Give times in seconds, with the start first. {_REMEDY}"
        )
    first, last = (min(whole.samples, round(seconds * whole.rate)) for seconds in (start, end))
    if (first, last) == (0, whole.samples):
        return clip
    segment = clip.segment(first, last)
    try:
        check_length(segment.info)
    except BadAudioError as error:
        return BadClip(f"the segment in {row.place}", str(error))
    return segment


def _segment_bounds(row: Row, columns: TimeColumns, length: float) -> tuple[float, float]:
    """Return a start and end in seconds. An empty cell, or Kaldi's end of -1, means the recording's own."""
    start, end = (_parse_seconds(row, column) for column in columns)
    start = start or 0.0
    if end is None or end == -1:
        return start, length
    return start, start + end if "dur" in normalize_name(columns.end) else end


def _parse_seconds(row: Row, column: str) -> float | None:
    value = row.value(column)
    if is_blank(value):
        return None
    if clock := _CLOCK.fullmatch(str(value).strip()):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    number = parse_number(str(value).replace(",", "."))  # 1,250 has a decimal comma here
    if number is None:
        raise row.error(
            f"{column!r} should be a time, such as 61.5 or 1:01.5, not {quote_value(value)}. {_REMEDY}"
        )
    return number / 1000 if normalize_name(column).rstrip(")]").endswith("ms") else number


@contextmanager
def _still_readable(clip: Clip) -> Iterator[None]:
    try:
        yield
    except BadAudioError as error:
        remedy = "If it has only moved, the run resumes with the new path."
        raise DataError(f"{clip.file.name} is now {error}. {remedy}") from None


def read_waves(clips: Sequence[Clip]) -> list[Frames]:
    """Return each whole clip as mono at 16 kHz, with exactly as many samples as its `info` says."""

    def read(clip: Clip) -> Frames:
        with _still_readable(clip):
            wave = read_wave(clip.file, clip.info, range(math.ceil(clip.info.seconds)))[: clip.info.resampled]
        return np.pad(wave, (0, clip.info.resampled - len(wave)))

    return list(parallel_map(read, clips))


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
        """The number of stacked frames in the range."""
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
        count = max(1, math.ceil(seconds / _MAX_PART_SECONDS))
        cuts = [rate * (seconds * index // count) for index in range(count)]
        return [range(start, stop) for start, stop in pairwise([*cuts, clip.frames(self.features)])]

    def _frame_rate(self, clip: Clip) -> int:
        return clip.info.rate if clip.info.bands else self.features.frames_per_second

    def _compute(self, job: tuple[Clip, range]) -> Frames:
        """Compute one part. With a second to spare on each side, only normalisation notices the cut."""
        (clip, part), features, rate = job, self.features, self._frame_rate(job[0])
        seconds = range(max(0, part.start // rate - 1), part.stop // rate + 2)
        with _still_readable(clip):
            if clip.info.bands:
                bands = read_precomputed(clip.file, clip.info, seconds)
            else:
                bands = features.compute_bands(read_wave(clip.file, clip.info, seconds))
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
            with (folder / _FEATURES_FILE).open("wb") as file:
                for frames in parallel_map(self._compute, jobs):
                    file.write(np.ascontiguousarray(frames, "<f4").data)
                    done += len(frames)
                    report_progress(f"Computing {self.features.kind} features", done, total)

        key = [asdict(replace(self.features, stack=1)), [clip.digest for clip in clips]]
        path = cache.entry("features", key, build) / _FEATURES_FILE
        if not path.is_file() or path.stat().st_size != 4 * total * self.features.width:
            raise DataError(f"The cached features in {path.parent} are damaged. Delete that folder.")
        mapped = np.asarray(np.memmap(path, "<f4", "r", shape=(total, self.features.width)))
        self._locations |= {clip.digest: (mapped, start) for clip, start in zip(clips, starts, strict=True)}

    def _frames(self, requests: Sequence[tuple[Clip, range]]) -> Iterator[Frames]:
        for clip, frames in requests:
            mapped, start = self._locations[clip.digest]
            yield mapped[start + frames.start : start + frames.stop]
