"""A dataset of recordings, in a folder or named by a table, and their labels by recording or by frame."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from etude.config.schema import DataConfig
from etude.config.settings import Settings
from etude.data.audio.clips import (
    BadClip,
    Clip,
    apply_segments,
    can_hold_out_recordings,
    detect_audio_columns,
    find_audio_column,
    find_time_columns,
    hash_audio,
    locate_audio,
    measure_clips,
    read_audio_rows,
    report_bad_clips,
)
from etude.data.audio.decoding import AudioFile, is_audio_input
from etude.data.audio.features import PRECOMPUTED
from etude.data.io.columns import ColumnChoice, has_text_column
from etude.data.io.rows import Row, as_list, is_blank, quote_value
from etude.data.io.sources import list_files
from etude.data.io.tables import is_table
from etude.data.labelled.dataset import RowDataset, RowDatasetBuilder
from etude.data.labelled.labels import Target, to_label
from etude.data.labelled.targets import TargetDatasetBuilder
from etude.data.text.tokenizer import PIPELINE_FILE, NoTokenizer, Tokenizer
from etude.errors import ConfigError, DataError
from etude.utils.files import value_digest
from etude.utils.logging import logger

_KEY = "data.audio_column"
_PEEKED_ROWS = 20

_SLACK_FRAMES = 3  # aligners that keep only whole windows give two or three frames fewer


class AudioRecord(NamedTuple):
    """One row of audio data: a clip, and its label if it has one."""

    clip: Clip
    target: Any = None


@dataclass(frozen=True)
class AudioDataset(RowDataset[AudioRecord]):
    """The clips of each split, by source."""

    groups: list[list[Clip]]  # all the clips of each source, whichever split they are in

    def describe(self) -> dict[str, Any]:
        return {
            split: {
                name: {"rows": len(rows), "seconds": _total_seconds(rows)} for name, rows in named.items()
            }
            for split, named in self.splits.items()
        }

    def files_in_use(self, config: DataConfig) -> list[Path]:
        contents = (clip.file.content for group in self.groups for clip in group)
        return [] if config.cache_features else [each for each in contents if isinstance(each, Path)]

    def headline(self) -> str:
        minutes = _total_seconds(self.train) / 60
        return re.sub(r"row(s?)", rf"recording\1 ({minutes:,.1f} minutes)", super().headline())


class AudioDatasetBuilder(RowDatasetBuilder[AudioRecord]):
    """Builds a dataset of recordings without labels."""

    is_audio = True
    labelled = False
    _unusable_reason = "no usable recording"
    _by_recording = False

    def fingerprints(self) -> dict[str, Any]:
        """Add to each source's digest the recordings that it names, or the folder names that label them."""
        digests = super().fingerprints()
        for (split, source), files in zip(self._given, self._audio_files, strict=True):
            entry = digests[f"data.{split}"][self._sources[split].index(source)]
            if not all(map(is_audio_input, source.files)):
                entry.append(value_digest(hash_audio(files, self._cache)))
            elif self.labelled or self._grouping:
                entry.append(value_digest([path.parent.name for path in source.files]))
        return digests

    def load_tokenizer(self, folder: Path) -> Tokenizer:
        return super().load_tokenizer(folder) if (folder / PIPELINE_FILE).is_file() else NoTokenizer()

    def tokenize(self, tokenizer: Tokenizer) -> AudioDataset:
        records = super().tokenize(tokenizer)
        groups = [[clip for clip in found if isinstance(clip, Clip)] for found in self._clips]
        return AudioDataset(**vars(records), groups=groups)

    def _read(self, path: Path) -> Iterator[Row]:
        return read_audio_rows(path, self._config.encoding)

    @cached_property
    def _column(self) -> str:
        rows = [row for rows in self._tables for row in rows]
        named = [row for row in rows if not is_audio_input(row.path)]
        choice = ColumnChoice(self._config.audio_column if named else None, _KEY)
        return find_audio_column(named or rows, choice)

    @cached_property
    def _audio_files(self) -> list[list[AudioFile | BadClip]]:
        return [locate_audio(rows, self._column, _KEY) for rows in self._tables]

    @cached_property
    def _clips(self) -> list[list[Clip | BadClip]]:
        clips = [
            apply_segments(measure_clips(files, self._cache), rows, self._config.segment_columns)
            for files, rows in zip(self._audio_files, self._tables, strict=True)
        ]
        for report in filter(None, (report_bad_clips(found, self._cache) for found in clips)):
            logger.warning(report)
        return clips

    def _interpret(self, rows: Sequence[Row], train_rows: int) -> tuple[list[AudioRecord | None], Settings]:
        if self._text.names:
            raise ConfigError(f"data.text_column is set, but this run reads audio. Did you mean {_KEY}?")
        return self._read_clips(train_rows)

    def _read_clips(self, train_rows: int) -> tuple[list[AudioRecord | None], Settings]:
        """Return a record for each row that has a usable recording, and the settings that those show."""
        clips = [clip if isinstance(clip, Clip) else None for found in self._clips for clip in found]
        bands = next(filter(None, clips)).info.bands
        found = {"model.audio.features": PRECOMPUTED, "model.audio.bands": bands, "model.audio.deltas": 0}
        records = [clip and AudioRecord(clip) for clip in clips]
        self._choose_grouping(records[:train_rows])
        return records, {_KEY: self._column} | (found if bands else {})

    def _choose_grouping(self, records: Sequence[AudioRecord | None]) -> None:
        usable = [record for record in records if record]
        strata = [self._stratum(record) for record in usable]
        self._by_recording = can_hold_out_recordings([record.clip for record in usable], strata)

    def _texts(self, record: AudioRecord) -> Sequence[str]:
        return [record.clip.recording if self._by_recording else record.clip.digest]

    def _default_source(self) -> Any:
        raise ConfigError("This recipe learns from your recordings. Name them with data.train=FOLDER.")


class LabelledAudioBuilder(TargetDatasetBuilder[AudioRecord], AudioDatasetBuilder):
    """Builds a dataset of recordings with a label for each."""

    labelled = True
    _unusable_reason = "no usable recording or no answer"

    def _interpret(self, rows: Sequence[Row], train_rows: int) -> tuple[list[AudioRecord | None], Settings]:
        records, found = super()._interpret(rows, train_rows)
        kept = [index for index, record in enumerate(records) if record]  # the others may have any label
        times = find_time_columns(rows[0], self._config.segment_columns) or ()
        targets, labelling = self._targets(
            [rows[index] for index in kept], sum(index < train_rows for index in kept), [self._column, *times]
        )
        for index, target in zip(kept, targets, strict=True):
            record = records[index]
            records[index] = None if target is None else record and AudioRecord(record.clip, target)
        self._choose_grouping(records[:train_rows])
        return records, found | labelling

    def _target(self, record: AudioRecord) -> Target:
        return record.target


def detect_media(data: DataConfig) -> tuple[bool, bool]:
    """Return whether the training data has audio, and whether it has text, judging by its start."""
    if data.audio_column or data.text_column or not data.train:
        return bool(data.audio_column), not data.audio_column
    with suppress(DataError):  # the builder will report it
        files = list_files(data.train[0].path, "data.train")
        table = next(filter(is_table, files), None)
        rows = list(islice(read_audio_rows(table, data.encoding), _PEEKED_ROWS)) if table else []
        audio, columns = any(map(is_audio_input, files)), detect_audio_columns(rows)
        if table:
            return audio or bool(columns), has_text_column(rows, columns)
        return audio, 2 * sum(map(is_audio_input, files)) < len(files)
    return False, True


def _total_seconds(records: Sequence[AudioRecord]) -> float:
    return sum(record.clip.info.seconds for record in records)


def has_frame_labels(cells: Sequence[Any], frames: Sequence[int]) -> bool:
    """Return whether cells label each frame: they are lists, or mostly about as many words as frames."""
    if any(as_list(cell) is not None for cell in cells):
        return True
    counts = (len(str(cell).split()) for cell in cells)
    wordy = sum(count > max(_SLACK_FRAMES, size / 4) for count, size in zip(counts, frames, strict=True))
    return 2 * wordy > len(cells)


def read_frame_labels(row: Row, column: str, frames: int, rate: int) -> list[str | None]:
    """Return each frame's label or None, from a label for each or spans of [start, end, label] in seconds."""
    cell = row.value(column)
    items = as_list(cell)
    items = str(cell).split() if items is None else items
    if all(isinstance(item, list | tuple | dict) for item in items):
        return _labels_from_spans(row, items, frames, rate)
    missing = frames - len(items)
    if abs(missing) > _SLACK_FRAMES:
        raise row.error(
            f"{column!r} has {len(items):,} labels, but the recording has {frames:,} frames, {rate} a "
            "second. Give one for each, or spans of [start, end, label] in seconds"
        )
    labels = [None if is_blank(item) else to_label(item, row) for item in items]
    return [*[None] * (missing // 2), *labels, *[None] * missing][:frames]


def _labels_from_spans(row: Row, spans: Sequence[Any], frames: int, rate: int) -> list[str | None]:
    labels: list[str | None] = [None] * frames
    for span in spans:
        try:
            start, end, label = itemgetter("start", "end", "label")(span) if isinstance(span, dict) else span
            first, last = (round(float(seconds) * rate) for seconds in (start, end))
        except (KeyError, TypeError, ValueError, OverflowError):
            raise row.error(f"{quote_value(span)} is not a span of [start, end, label]") from None
        if not 0 <= first <= last <= frames + _SLACK_FRAMES:
            raise row.error(
                f"the span {quote_value(span)} is not within the recording's {frames / rate:.2f} seconds"
            )
        labels[first:last] = [to_label(label, row)] * len(labels[first:last])
    return labels
