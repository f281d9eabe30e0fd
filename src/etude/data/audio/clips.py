"""From rows that name recordings to clips: recordings that are known by content, and found usable.

Rows that name a part of a recording, by its start and its end or duration.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from etude.data.audio.decoding import (
    AudioFile,
    AudioInfo,
    BadAudioError,
    check_length,
    is_audio_input,
    measure_audio,
)
from etude.data.audio.features import PRECOMPUTED, FeatureConfig
from etude.data.io.cache import Cache, parallel_map
from etude.data.io.columns import ColumnChoice, find_columns, unclear_column_error
from etude.data.io.downloads import fetch_each, fetch_optional, resolve_url, restore_urls
from etude.data.io.rows import RECORDING, Row, is_blank, normalize_name, parse_number, quote_value
from etude.data.io.tables import read_table_or_lines
from etude.errors import DataError
from etude.utils.files import display_path, read_json, write_json, write_text
from etude.utils.logging import quote_data, report_progress
from etude.utils.urls import is_url, split_url, strip_credentials

AUDIO = "audio"
_SAMPLED_ROWS = 20
_FAULTS_SHOWN = 20


class Clip(NamedTuple):
    sound: AudioFile
    digest: str  # of the recording, and for a segment also of where it lies
    info: AudioInfo

    @property
    def recording(self) -> str:
        """The digest of the whole recording."""
        return self.digest.partition(":")[0]

    def frames(self, features: FeatureConfig) -> int:
        return self.info.samples if self.info.bands else features.count_frames(self.info.resampled)

    def check_fit(self, features: FeatureConfig) -> None:
        """A file of precomputed features stands in for the filter bank."""
        if not self.info.bands and features.kind == PRECOMPUTED:
            raise DataError(f"{self.sound.name} is a recording, but the model reads precomputed features.")
        if self.info.bands not in (0, features.bands):
            raise DataError(
                f"{self.sound.name} has shape [{self.info.samples}, {self.info.bands}], "
                f"but the model reads [frames, {features.bands}]."
            )


class BadClip(NamedTuple):
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name} is {self.reason}"


def read_audio_rows(path: Path, encoding: str | None = None, every_row: bool = False) -> Iterator[Row]:
    """Of a table or a list of paths. A recording is a row by itself, whose folder may be its label."""
    if is_audio_input(path):
        fields = {AUDIO: restore_urls(display_path(path)), "folder": path.absolute().parent.name}
        return iter([Row(path, 1, fields, RECORDING)])
    rows = read_table_or_lines(path, encoding, every_row, AUDIO)
    return (row for row in rows if every_row or not all(map(is_blank, row.fields.values())))


def detect_audio_columns(rows: Sequence[Row]) -> list[str]:
    """Those that name files of audio, or hold them."""
    some = rows[:: max(1, len(rows) // _SAMPLED_ROWS)]
    counts = Counter(name for row in some for name, value in row.fields.items() if _sounds(value))
    return [name for name, count in counts.items() if 2 * count > len(some)]


def find_audio_column(rows: Sequence[Row], asked: ColumnChoice) -> str:
    if len(found := find_columns(rows, asked, [AUDIO]) or detect_audio_columns(rows)) != 1:
        raise unclear_column_error(rows[0], "the audio", asked.key.replace("text", "audio"))
    return found[0]


def locate_audio(rows: Sequence[Row], column: str, key: str) -> list[AudioFile | BadClip]:
    def sound(row: Row) -> AudioFile | BadClip:
        return _sound(row, AUDIO if row.is_recording else column, key)

    some = (row for row in rows[:: max(1, len(rows) // _SAMPLED_ROWS)] if not row.is_recording)
    if any(resolve_url(row.path, "") or is_url(row.value(column, key)) for row in some):
        return fetch_each(sound, rows, "Fetching recordings")
    return list(map(sound, rows))


def hash_audio(sounds: Sequence[AudioFile | BadClip], cache: Cache) -> list[str]:
    """Empty for a fault."""
    contents = [sound.content if isinstance(sound, AudioFile) else b"" for sound in sounds]
    of_files = iter(cache.digests([content for content in contents if isinstance(content, Path)]))
    return [
        next(of_files) if isinstance(content, Path) else hashlib.sha256(content).hexdigest() * bool(content)
        for content in contents
    ]


def measure_clips(sounds: Sequence[AudioFile | BadClip], cache: Cache) -> list[Clip | BadClip]:
    """Each is read through once, and what that showed is cached."""
    digests = hash_audio(sounds, cache)

    def survey(folder: Path) -> None:
        distinct = dict(zip(contents, sounds, strict=True))  # many segments may share one recording
        found = {}
        for content, each in zip(distinct, parallel_map(_extent_or_reason, distinct.values()), strict=True):
            found[content] = each
            report_progress("Checking recordings", len(found), len(distinct))
        write_json(folder / "extents.json", {"extents": [found[content] for content in contents]})

    precomputed = [isinstance(sound, AudioFile) and sound.precomputed for sound in sounds]
    contents, key = list(zip(digests, precomputed, strict=True)), [digests, precomputed]
    extents = read_json(cache.entry("recordings", key, survey) / "extents.json", DataError)["extents"]
    return list(map(_clip, sounds, digests, extents))


def report_bad_clips(
    found: Sequence[Clip | BadClip], cache: Cache, others_usable: bool = False
) -> str | None:
    """Names and counts the unusable ones. Raises if that is all of them, and there are no others."""
    if not (faults := [each for each in found if isinstance(each, BadClip)]):
        return None
    kinds = Counter(fault.reason.partition(":")[0] for fault in faults)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
    lines = list(map(str, faults))
    if len(lines) > _FAULTS_SHOWN:
        text = "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace").decode()
        listing = cache.entry("unusable", text, lambda to: write_text(to / "files.txt", text)) / "files.txt"
        lines[_FAULTS_SHOWN:] = [f"All of them are in {listing}"]
    report = "\n  ".join([f"{len(faults):,} of {len(found):,} recordings cannot be used ({counts}):", *lines])
    if len(faults) == len(found) and not others_usable:
        raise DataError(report)
    return report


def without_audio_bytes(row: Row) -> Row:
    """To write beside an answer: a cell that holds a whole recording keeps only its name."""
    held = {name: value.get("path") for name, value in row.fields.items() if _holds_bytes(value)}
    return Row(row.path, row.number, row.fields | held, row.unit)


def _holds_bytes(value: Any) -> bool:
    """As the `datasets` library saves audio in Parquet."""
    return isinstance(value, dict) and isinstance(value.get("bytes"), bytes)


def _sounds(value: Any) -> bool:
    value = value.get("path") if isinstance(value, dict) and not _holds_bytes(value) else value
    value = split_url(value)[1] if is_url(value) else value
    return _holds_bytes(value) or (isinstance(value, str) and is_audio_input(Path(value.strip())))


def _sound(row: Row, column: str, key: str) -> AudioFile | BadClip:
    value = row.value(column, key)
    if _holds_bytes(value):
        return AudioFile(row.place, value["bytes"])
    value = value.get("path", value) if isinstance(value, dict) else value
    if is_blank(value):
        return BadClip(row.place, "missing: the row names no file")
    if not isinstance(value, str):
        raise row.error(f"{column!r} should name a file of audio, not {quote_value(value)}")
    for path in [row.path] if row.is_recording else _places(row, value):
        try:
            with path.open("rb"):
                return AudioFile(display_path(path), path)
        except PermissionError as error:
            return BadClip(display_path(path), f"unreadable: {error.strerror}")
        except (OSError, ValueError):
            continue
    name = strip_credentials(value) if is_url(value) else value
    return BadClip(quote_data(name[:200]), "missing" + f": named in {row.place}" * (not row.is_recording))


def _places(row: Row, name: str) -> Iterator[Path]:
    """Beside the table, wherever that came from; then in the working directory."""
    spellings = dict.fromkeys([name, name.strip(), name.strip().replace("\\", "/")])
    yield from (row.path.parent / spelling for spelling in spellings)
    for spelling in spellings:
        address = spelling if is_url(spelling) else resolve_url(row.path, spelling)
        if address and (copy := fetch_optional(address, row.place)):
            yield copy
    yield from map(Path, spellings)


def _clip(sound: AudioFile | BadClip, digest: str, extent: Any) -> Clip | BadClip:
    if isinstance(sound, BadClip):
        return sound
    return BadClip(sound.name, extent) if isinstance(extent, str) else Clip(sound, digest, AudioInfo(*extent))


def _extent_or_reason(sound: AudioFile | BadClip) -> AudioInfo | str | None:
    try:
        return measure_audio(sound) if isinstance(sound, AudioFile) else None
    except BadAudioError as error:
        return str(error)


_UNIT = "(times?)?(s|secs?|seconds|ms)?"
_START = re.compile(f"(segment)?(start|begin|onset){_UNIT}")
_END = re.compile(f"(segment)?(end|stop){_UNIT}")
_OFFSET = re.compile(f"offset{_UNIT}")  # an end beside `onset`, and otherwise a start
_DURATION = re.compile(f"(duration|dur){_UNIT}")
_CLOCK = re.compile(r"(?:(\d{1,3}):)?(\d{1,4}):(\d\d(?:[.,]\d+)?)")
_SLACK_SECONDS = 0.25  # times are rounded, and programs disagree on the length of an MP3
_FEWEST_RECORDINGS, _FEWEST_OF_A_CLASS = 10, 3
_REMEDY = "To read the recordings whole, rename the columns, or train with data.segment_columns=[]"


class TimeColumns(NamedTuple):
    start: str
    end: str  # or the duration


def find_time_columns(row: Row, asked: Sequence[str] | None = None) -> TimeColumns | None:
    """The columns that bound this row's segment: those `asked` for, or else those with the usual names."""
    if asked is not None:
        if not asked or row.is_recording:
            return None
        if len(asked) != 2:
            raise row.error("data.segment_columns should name two columns: a start, and an end or a duration")
        for column in asked:
            row.value(column, "data.segment_columns")  # which refuses one that the table lacks
        return TimeColumns(*asked)

    def named(pattern: re.Pattern[str]) -> list[str]:
        return [
            name for name in row.fields if pattern.fullmatch(re.sub(r"[()\[\]]", "", normalize_name(name)))
        ]

    if not (starts := named(_START) or named(_OFFSET)):
        return None
    ends = [name for name in (*named(_END), *named(_OFFSET), *named(_DURATION)) if name not in starts]
    if not ends:
        raise row.error(f"{starts[0]!r} starts a segment, but no column gives its end or duration. {_REMEDY}")
    return TimeColumns(starts[0], ends[0])


def apply_segments(
    found: Sequence[Clip | BadClip], rows: Sequence[Row], asked: Sequence[str] | None = None
) -> list[Clip | BadClip]:
    """Narrow each row's recording to the segment that the row gives, if it gives one."""
    segments = []
    for clip, row in zip(found, rows, strict=True):
        columns = find_time_columns(row, asked)
        segments.append(_segment(clip, row, columns) if columns and isinstance(clip, Clip) else clip)
    return segments


def can_hold_out_recordings(clips: Sequence[Clip], classes: Sequence[Hashable]) -> bool:
    """Whether a split can keep the segments of each recording on one side, as they share its voice and room.

    With only a few recordings it cannot: it would hold out a whole class, or nothing.
    """
    by_class: dict[Hashable, set[str]] = defaultdict(set)
    for clip, own in zip(clips, classes, strict=True):
        by_class[own].add(clip.recording)
    enough = len({clip.recording for clip in clips}) >= _FEWEST_RECORDINGS
    return enough and median(map(len, by_class.values())) >= _FEWEST_OF_A_CLASS


def _segment(clip: Clip, row: Row, columns: TimeColumns) -> Clip | BadClip:
    whole = clip.info
    start, end = _bounds(row, columns, whole.seconds)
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
    extent = whole._replace(samples=last - first, skipped=first)
    try:
        check_length(extent)
    except BadAudioError as error:
        return BadClip(f"the segment in {row.place}", str(error))
    return Clip(clip.sound, f"{clip.digest}:{first}-{last}", extent)


def _bounds(row: Row, columns: TimeColumns, length: float) -> tuple[float, float]:
    """An empty cell stands for the recording's own start or end, and so does Kaldi's end of -1."""
    start, end = (_seconds(row, column) for column in columns)
    start = start or 0.0
    if end is None or end == -1:
        return start, length
    return start, start + end if "dur" in normalize_name(columns.end) else end


def _seconds(row: Row, column: str) -> float | None:
    if is_blank(value := row.value(column)):
        return None
    if clock := _CLOCK.fullmatch(str(value).strip()):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    if (number := parse_number(str(value).replace(",", "."))) is None:  # 1,250 has a decimal comma here
        raise row.error(
            f"{column!r} should be a time, such as 61.5 or 1:01.5, not {quote_value(value)}. {_REMEDY}"
        )
    return number / 1000 if normalize_name(column).rstrip(")]").endswith("ms") else number
