"""Rows that name a part of a recording, by its start and its end or duration."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import median
from typing import NamedTuple

from etude.data.clips import Clip, Fault
from etude.data.decoding import Unusable
from etude.data.numerals import number_in
from etude.data.rows import Row, brief, is_blank, plain_name
from etude.data.sound import check_length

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


def time_columns(row: Row, asked: Sequence[str] | None = None) -> TimeColumns | None:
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
        return [name for name in row.fields if pattern.fullmatch(re.sub(r"[()\[\]]", "", plain_name(name)))]

    if not (starts := named(_START) or named(_OFFSET)):
        return None
    ends = [name for name in (*named(_END), *named(_OFFSET), *named(_DURATION)) if name not in starts]
    if not ends:
        raise row.error(f"{starts[0]!r} starts a segment, but no column gives its end or duration. {_REMEDY}")
    return TimeColumns(starts[0], ends[0])


def segments_of(
    found: Sequence[Clip | Fault], rows: Sequence[Row], asked: Sequence[str] | None = None
) -> list[Clip | Fault]:
    """Narrow each row's recording to the segment that the row gives, if it gives one."""
    segments = []
    for clip, row in zip(found, rows, strict=True):
        columns = time_columns(row, asked)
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


def _segment(clip: Clip, row: Row, columns: TimeColumns) -> Clip | Fault:
    whole = clip.extent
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
    except Unusable as error:
        return Fault(f"the segment in {row.place}", str(error))
    return Clip(clip.sound, f"{clip.digest}:{first}-{last}", extent)


def _bounds(row: Row, columns: TimeColumns, length: float) -> tuple[float, float]:
    """An empty cell stands for the recording's own start or end, and so does Kaldi's end of -1."""
    start, end = (_seconds(row, column) for column in columns)
    start = start or 0.0
    if end is None or end == -1:
        return start, length
    return start, start + end if "dur" in plain_name(columns.end) else end


def _seconds(row: Row, column: str) -> float | None:
    if is_blank(value := row.value(column)):
        return None
    if clock := _CLOCK.fullmatch(str(value).strip()):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    if (number := number_in(str(value).replace(",", "."))) is None:  # 1,250 has a decimal comma here
        raise row.error(f"{column!r} should be a time, such as 61.5 or 1:01.5, not {brief(value)}. {_REMEDY}")
    return number / 1000 if plain_name(column).rstrip(")]").endswith("ms") else number
